// Random numbers only.
function getRandomValues(array) {
  const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
  for (let at = 0; at < bytes.length; at += 65536)
    bytes.set(host.random(Math.min(65536, bytes.length - at) | 0), at);
  return array;
}

function randomUUID() {
  const bytes = host.random(16);
  bytes[6] = (bytes[6] & 0x0f) | 0x40;
  bytes[8] = (bytes[8] & 0x3f) | 0x80;
  return bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

return {
  getRandomValues,
  randomUUID,
  randomBytes: (size) => getRandomValues(use("buffer").Buffer.alloc(size)),
};
