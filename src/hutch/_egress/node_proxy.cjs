// Sends fetch, http and https through the proxy on a Node that predates NODE_USE_ENV_PROXY.
// A newer one's fetch is taken over too, since it reports a denial as "Request was cancelled".
"use strict";

const DISPATCHER = Symbol.for("undici.globalDispatcher.1");

const isA = (name) => (value) => value && value.constructor && value.constructor.name === name;

// Node 22 warns of NODE_USE_ENV_PROXY at every start, which would end up in every result's stderr.
function muteWarning() {
  const { emitWarning } = process;
  process.emitWarning = function (...args) {
    if (!args[1] || args[1].code !== "UNDICI-EHPA") emitWarning.apply(this, args);
  };
}

function install(proxy, direct) {
  const http = require("http");
  const https = require("https");
  const net = require("net");
  const tls = require("tls");

  function tunnel(host, port, done) {
    if (direct.includes(host) || `${host}:${port}` === proxy.host) {
      const socket = net.connect(port, host).once("error", done);
      return void socket.once("connect", () => done(null, socket.off("error", done)));
    }
    const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
    const to = { host: proxy.hostname, port: proxy.port, agent: false };
    http
      .request({ ...to, method: "CONNECT", path, headers: { host: path } })
      .once("connect", (reply, socket, head) => {
        if (reply.statusCode !== 200) {
          socket.destroy();
          return done(new Error(reply.statusMessage));
        }
        if (head.length) socket.unshift(head);
        done(null, socket);
      })
      .once("error", done)
      .end();
  }

  function connect(options, secure, done) {
    const { host } = options;
    tunnel(host, Number(options.port) || (secure ? 443 : 80), (error, socket) => {
      if (error || !secure) return done(error, socket);
      const servername = options.servername || (net.isIP(host) ? undefined : host);
      const secured = tls.connect({ ...options, path: undefined, socket, servername });
      secured.once("error", done);
      secured.once("secureConnect", () => done(null, secured.off("error", done)));
    });
  }

  const knowsOfProxies = process.allowedNodeEnvironmentFlags.has("--use-env-proxy");
  if (knowsOfProxies) muteWarning();
  for (const { globalAgent } of knowsOfProxies ? [] : [http, https]) {
    const plainly = globalAgent.createConnection;
    globalAgent.createConnection = function (options, done) {
      if (options.socketPath) return plainly.call(this, options, done);
      connect(options, globalAgent === https.globalAgent, done);
    };
  }

  // Node does not export its fetch's Agent class, but loading fetch leaves an instance behind.
  // That takes some 30 ms, so it waits for the first call.
  const { fetch } = globalThis;
  let isFirst = true;
  if (!fetch) return;
  globalThis.fetch = function (...args) {
    if (isFirst) {
      isFirst = false;
      new Headers();
      const current = globalThis[DISPATCHER];
      // Node's proxying dispatcher holds a plain Agent. Any other was the program's own choice.
      const within = isA("EnvHttpProxyAgent")(current) ? Reflect.ownKeys(current) : [];
      const agent = [current, ...within.map((key) => current[key])].find(isA("Agent"));
      if (agent) {
        globalThis[DISPATCHER] = new agent.constructor({
          connect: ({ hostname, port, protocol }, done) =>
            connect({ host: hostname.replace(/^\[|\]$/g, ""), port }, protocol === "https:", done),
        });
      }
    }
    return fetch(...args);
  };
}

const { HUTCH_SOCKS_PROXY: address, NO_PROXY: direct = "" } = process.env; // one port serves all
if (address && !process.versions.deno && !process.versions.bun) {
  install(new URL(address), direct.split(","));
}
