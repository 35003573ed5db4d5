// The functions that the host offers, as in _guest/kernels/node_host.js. Each returns a promise.
const SIDE = 3;
const { functions, max_size, at_once } = host.settings.host;
const { Buffer, TextDecoder } = use("buffer");
const decoder = new TextDecoder();
const pending = new Map();
const queue = [];
let partial = "";
let count = 0;

class HostError extends Error {
  name = "HostError";
}

function listen() {
  const bytes = host.read(SIDE, 65536);
  if (!bytes.length)
    for (const call of pending.keys())
      deliver({ call, error: "HostError", message: "the host has gone" });
  const lines = decoder.decode(bytes, { stream: true }).split("\n");
  lines[0] = partial + lines[0];
  partial = lines.pop();
  for (const line of lines) if (line) deliver(JSON.parse(line));
}

function deliver(reply) {
  pending.get(reply.call)?.(reply);
  if (pending.delete(reply.call)) queue.shift()?.();
  if (!pending.size) loop.readers.delete(SIDE);
}

const offer =
  (name) =>
  async (...args) => {
    const error = new HostError(); // made here, where the stack still has the caller
    const call = String(count++);
    const line = `\n${JSON.stringify({ call, name, args, kwargs: {} })}\n`;
    if (Buffer.byteLength(line) > max_size)
      throw new HostError(`the arguments of ${name} are over ${max_size} bytes; send less`);
    const reply = await new Promise((settle) => {
      const begin = () => (
        pending.set(call, settle),
        loop.readers.set(SIDE, listen),
        loop.print(SIDE, line)
      );
      pending.size < at_once ? begin() : queue.push(begin);
    });
    if (!("error" in reply)) return reply.value;
    const stack = error.stack.replace(/.*/, () => `${reply.error}: ${reply.message}`);
    throw Object.assign(error, { name: reply.error, message: reply.message, stack });
  };

return {
  HostError,
  ...Object.fromEntries(Object.keys(functions).map((name) => [name, offer(name)])),
};
