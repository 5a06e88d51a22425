// Runs the oidc-provider package as a company's identity provider, and prints its URL. Every account is in the group engineering.
// Usage: node oidc_provider.js REDIRECT_URI
import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const provider = new Provider(issuer, {
  clients: [{ client_id: "toolgate", client_secret: "client-secret", redirect_uris: [process.argv[2]] }],
  claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
  features: { devInteractions: { enabled: false } }, // its pages load a font from the internet
  findAccount: (_, accountId) => ({
    accountId,
    claims: () => ({ sub: accountId, name: accountId, email: `${accountId}@example.com`, email_verified: true, groups: ["engineering"] }),
  }),
});
const serveProvider = provider.callback();

async function serveLogin(request, response) {
  if (request.method === "GET") {
    return response.writeHead(200, { "Content-Type": "text/html" }).end(`<form method="post"><label>Account <input name="account"></label><button>Log in</button></form>`);
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

server.on("request", (request, response) => (request.url.startsWith("/interaction/") ? serveLogin : serveProvider)(request, response));
console.log(`Issuer: ${issuer}`);
