// Lists the tools with each official TypeScript client, calls every tool, and prints the tools of each client as one JSON array.
// Usage: node typescript_list_client.js URL, with the token in GATEWAY_TOKEN.
const v1 = { ...await import("@modelcontextprotocol/sdk/client/index.js"), ...await import("@modelcontextprotocol/sdk/client/streamableHttp.js") };
const v2 = await import("@modelcontextprotocol/client");

const lists = [];
for (const [sdk, options] of [[v1, {}], [v2, {}], [v2, { versionNegotiation: { mode: { pin: "2026-07-28" } } }]]) {
  const client = new sdk.Client({ name: "test", version: "1" }, options);
  await client.connect(new sdk.StreamableHTTPClientTransport(new URL(process.argv[2]), {
    requestInit: { headers: { Authorization: `Bearer ${process.env.GATEWAY_TOKEN}` } },
  }));
  const { tools } = await client.listTools();
  for (const { name } of tools) {
    const result = await client.callTool({ name, arguments: { id: 1 } });
    if (result.isError) throw new Error(`${name}: ${result.content[0].text}`);
  }
  lists.push(tools);
  await client.close();
}
console.log(JSON.stringify(lists));
