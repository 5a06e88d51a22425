// Runs sessions of the official TypeScript clients for the differential test. It prints the port of a loopback HTTP server,
// on which each POST of {session, method, params} calls one client method and returns {result | error, requests, progress, updates}.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import * as types from "@modelcontextprotocol/sdk/types.js";

const sdks = {
  v1: {
    ...await import("@modelcontextprotocol/sdk/client/index.js"),
    ...await import("@modelcontextprotocol/sdk/client/stdio.js"),
    ...await import("@modelcontextprotocol/sdk/client/streamableHttp.js"),
  },
  v2: { ...await import("@modelcontextprotocol/client"), ...await import("@modelcontextprotocol/client/stdio") },
};
const v1Schemas = {
  "elicitation/create": types.ElicitRequestSchema,
  "sampling/createMessage": types.CreateMessageRequestSchema,
  "roots/list": types.ListRootsRequestSchema,
  "notifications/progress": types.ProgressNotificationSchema,
  "notifications/resources/updated": types.ResourceUpdatedNotificationSchema,
};

async function connect(session, { sdkVersion, command, url, token }) {
  const sdk = sdks[sdkVersion];
  const getHandlerKey = (method) => sdkVersion === "v1" ? v1Schemas[method] : method;
  const client = session.client = new sdk.Client({ name: "test", version: "1" }, {
    capabilities: { elicitation: { form: {}, url: {} }, sampling: {}, roots: {} },
    versionNegotiation: { mode: command ? "legacy" : "auto" }, // over stdio, "auto" starts a second process as a probe
  });
  client.setRequestHandler(getHandlerKey("elicitation/create"), ({ params }) => {
    session.requests.push(params);
    if (params.mode === "url") {
      return { action: "accept" };
    }
    return { action: "accept", content: params.requestedSchema.properties.name ? { name: "Ada" } : { interpretation: "snake" } };
  });
  client.setRequestHandler(getHandlerKey("sampling/createMessage"), () => ({ model: "test", role: "assistant", content: { type: "text", text: "Hello" } }));
  client.setRequestHandler(getHandlerKey("roots/list"), () => ({ roots: [] }));
  // The onprogress option would lose a notification that arrives in the same chunk as the result.
  client.setNotificationHandler(getHandlerKey("notifications/progress"), ({ params }) => session.progress.push(params));
  client.setNotificationHandler(getHandlerKey("notifications/resources/updated"), ({ params }) => session.updates.push(params));
  await client.connect(command
    ? new sdk.StdioClientTransport({ command: command[0], args: command.slice(1), stderr: "ignore" })
    : new sdk.StreamableHTTPClientTransport(new URL(url), { requestInit: { headers: token ? { Authorization: `Bearer ${token}` } : {} } }));
  return { serverInfo: client.getServerVersion(), capabilities: client.getServerCapabilities(), instructions: client.getInstructions() };
}

// callTool runs the tool as a 2025-11-25 task if its definition requires one and the client supports it.
async function callTool({ client, tools }, params) {
  if (!client.experimental?.tasks || tools.find(({ name }) => name === params.name)?.execution?.taskSupport !== "required") {
    return client.callTool(params);
  }
  const { result, error } = (await Array.fromAsync(client.experimental.tasks.callToolStream(params))).at(-1);
  return result ?? Promise.reject(error);
}

async function listTools(session) {
  const result = await session.client.listTools();
  session.tools = result.tools;
  return result;
}

// At 2026-07-28, a subscription is a subscriptions/listen stream.
async function subscribeToResource(session, params) {
  if (session.client.getProtocolEra?.() === "modern") {
    session.subscription = await session.client.listen({ resourceSubscriptions: [params.uri] });
  } else {
    await session.client.subscribeResource(params);
  }
  return {};
}

async function unsubscribeFromResource({ client, subscription }, params) {
  await (subscription ? subscription.close() : client.unsubscribeResource(params));
  return {};
}

const methods = {
  "connect": connect,
  "close": ({ client }) => client.close(),
  "notifications": async () => {},
  "tools/list": listTools,
  "tools/call": callTool,
  "prompts/list": ({ client }) => client.listPrompts(),
  "prompts/get": ({ client }, params) => client.getPrompt(params),
  "resources/list": ({ client }) => client.listResources(),
  "resources/templates/list": ({ client }) => client.listResourceTemplates(),
  "resources/read": ({ client }, params) => client.readResource(params),
  "resources/subscribe": subscribeToResource,
  "resources/unsubscribe": unsubscribeFromResource,
  "completion/complete": ({ client }, params) => client.complete(params),
};

const sessions = {};
const server = createServer(async (request, response) => {
  const { session: sessionId, method, params } = await json(request);
  const session = sessions[sessionId] ??= { tools: [], requests: [], progress: [], updates: [] };
  const outcome = await methods[method](session, params).then((result) => ({ result }), ({ code, message, data }) => ({ error: { code, message, data } }));
  response.end(JSON.stringify({ ...outcome, requests: session.requests.splice(0), progress: session.progress, updates: session.updates }));
});
server.keepAliveTimeout = 0;
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
