// connectClient connects the official TypeScript client of sdkVersion (v1 or v2) to url, with the token in GATEWAY_TOKEN.
export async function connectClient(sdkVersion, url) {
  const { Client, StreamableHTTPClientTransport } = sdkVersion === "v2"
    ? await import("@modelcontextprotocol/client")
    : { ...await import("@modelcontextprotocol/sdk/client/index.js"), ...await import("@modelcontextprotocol/sdk/client/streamableHttp.js") };
  const client = new Client({ name: "test", version: "1" }, sdkVersion === "v2" ? { versionNegotiation: { mode: { pin: "2026-07-28" } } } : {});
  await client.connect(new StreamableHTTPClientTransport(new URL(url), {
    requestInit: { headers: { Authorization: `Bearer ${process.env.GATEWAY_TOKEN}` } },
  }));
  return client;
}
