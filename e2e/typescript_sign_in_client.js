// Signs an official TypeScript client in to a gateway, and calls a tool before and after a refresh.
// Usage: node typescript_sign_in_client.js v1|v2 URL
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";

const [sdkVersion, url] = process.argv.slice(2);
const { Client, StreamableHTTPClientTransport } = sdkVersion === "v2"
  ? await import("@modelcontextprotocol/client")
  : { ...await import("@modelcontextprotocol/sdk/client/index.js"), ...await import("@modelcontextprotocol/sdk/client/streamableHttp.js") };

const callbackServer = createServer((_, response) => response.end("Signed in")).listen(0, "127.0.0.1");
await once(callbackServer, "listening");
const callbackRequest = once(callbackServer, "request");
const redirectUrl = `http://127.0.0.1:${callbackServer.address().port}/callback`;
const stored = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: `TypeScript ${sdkVersion}`, redirect_uris: [redirectUrl] },
  clientInformation: () => stored.client,
  saveClientInformation: (client) => void (stored.client = client),
  tokens: () => stored.tokens,
  saveTokens: (tokens) => void (stored.tokens = tokens),
  codeVerifier: () => stored.verifier,
  saveCodeVerifier: (verifier) => void (stored.verifier = verifier),
  discoveryState: () => stored.discovery,
  saveDiscoveryState: (discovery) => void (stored.discovery = discovery),
  redirectToAuthorization: (authorizationUrl) => console.log(authorizationUrl.href),
};
const newTransport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });
const newClient = () => new Client({ name: "test", version: "1" }, sdkVersion === "v2" ? { versionNegotiation: { mode: { pin: "2026-07-28" } } } : {});

const unauthorizedTransport = newTransport();
await assert.rejects(newClient().connect(unauthorizedTransport));
const [request] = await callbackRequest;
const response = new URL(request.url, redirectUrl).searchParams;
await unauthorizedTransport.finishAuth(sdkVersion === "v2" ? response : response.get("code"));

const client = newClient();
await client.connect(newTransport());
async function callEcho(text) {
  const result = await client.callTool({ name: "notes__echo", arguments: { text } });
  assert.equal(result.content[0].text, JSON.stringify({ text }));
}
await callEcho("before");
const firstRefreshToken = stored.tokens.refresh_token;
stored.tokens = { ...stored.tokens, access_token: "invalid" };
await callEcho("after");
assert.notEqual(stored.tokens.refresh_token, firstRefreshToken);
await client.close();
callbackServer.unref();
console.log("All calls succeeded");
