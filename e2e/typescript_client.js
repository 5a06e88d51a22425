// Calls tools that are denied, declined and approved late with an official TypeScript client, and prints one line of JSON per step.
// Usage: node typescript_client.js v1|v2 URL, with the token in GATEWAY_TOKEN.
import { connectClient } from "./typescript_connect.js";

const client = await connectClient(...process.argv.slice(2));
const printStep = (step) => console.log(JSON.stringify(step));

printStep(await client.listTools());
printStep(await client.callTool({ name: "notes__echo", arguments: { text: "hello" } }));
printStep(await client.callTool({ name: "notes__delete_note" }));

// The tool has an outputSchema, against which the client validates the result of each retry.
const declinedCall = { name: "notes__send_note", arguments: { text: "declined" } };
let result = await client.callTool(declinedCall);
printStep(result);
while (result._meta?.["toolgate/pending"]) {
  result = await client.callTool(declinedCall);
}
printStep(result);

result = await client.callTool({ name: "notes__send_note", arguments: { text: "late" } });
printStep(result);
for (let pending; (pending = result._meta?.["toolgate/pending"]); ) {
  result = await client.callTool({ name: "toolgate_wait", arguments: { invocationId: pending.invocationId } });
}
printStep(result);
await client.close();
