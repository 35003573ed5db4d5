// Runs in the installer's sandbox: installs what request.json lists, with npm.
"use strict";

const { spawnSync } = require("child_process");
const fs = require("fs");
const path = require("path");

const request = JSON.parse(fs.readFileSync("request.json", "utf8"));
const env = { ...process.env };
const settings = { audit: false, fund: false, "update-notifier": false, "package-lock": false };
Object.assign(settings, { loglevel: "http", "fetch-retries": 1, "fetch-retry-mintimeout": 1000 });

for (const { role, place, scheme, variable } of request.sources) {
  settings[role] = place;
  if (!variable) continue;
  // A placeholder stands for both the user and the password.
  const pair = Buffer.from(env[variable].includes(":") ? env[variable] : `:${env[variable]}`);
  const [name, login] =
    scheme === "Bearer" ? ["_authToken", env[variable]] : ["_auth", pair.toString("base64")];
  const { host, pathname } = new URL(place);
  settings[`//${host}${pathname}:${name}`] = login;
}
if (request.unverified.length) settings["strict-ssl"] = false;
// npm builds a dependency on a git repository even when it is told to ignore scripts.
if (!request.scripts) Object.assign(settings, { "ignore-scripts": true, git: "false" });
if (fs.existsSync("authorities.pem")) env.NODE_EXTRA_CA_CERTS = path.resolve("authorities.pem");
// With Node's own headers, an add-on can be built without fetching them.
const prefix = path.resolve(process.execPath, "../..");
if (fs.existsSync(`${prefix}/include/node/common.gypi`)) env.npm_config_nodedir = prefix;

const lines = Object.entries(settings).map(([name, value]) => `${name}=${JSON.stringify(value)}\n`);
fs.writeFileSync("npmrc", lines.join(""));
env.npm_config_userconfig = path.resolve("npmrc");
env.npm_config_globalconfig = path.resolve("none");
fs.mkdirSync("layer/node_modules", { recursive: true });
fs.writeFileSync("layer/package.json", "{}");

const done = spawnSync("npm", ["install", "--", ...request.packages], {
  cwd: "layer",
  env,
  stdio: "inherit",
});
if (done.error) console.error(`npm cannot be run (${done.error.code}); install it beside node`);
if (done.status !== 0) process.exit(1);
fs.rmSync("layer/node_modules/.package-lock.json", { force: true }); // URLs there may be signed
fs.copyFileSync("resolve.cjs", "layer/resolve.cjs");
