// Calls tools with an official TypeScript client, which validates each result against the tool's outputSchema, and prints the results as a JSON array.
// Usage: node typescript_call.js v1|v2 URL TOOL..., with the token in GATEWAY_TOKEN.
import { connectClient } from "./typescript_connect.js";

const [sdkVersion, url, ...toolNames] = process.argv.slice(2);
const client = await connectClient(sdkVersion, url);
await client.listTools(); // caches the output schemas
console.log(JSON.stringify(await Promise.all(toolNames.map((name) => client.callTool({ name, arguments: {} })))));
await client.close();
