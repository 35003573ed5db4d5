// `process.stdin`. It keeps the program alive only while it flows.
const { Buffer, TextDecoder } = use("buffer");
const EventEmitter = use("events");

class Input extends EventEmitter {
  fd = 0;
  #decoder = null;
  #ended = false;
  #held = []; // for `read`

  #take = () => {
    const bytes = host.read(0, 65536);
    const chunk =
      this.#decoder?.decode(bytes, { stream: bytes.length > 0 }) ?? Buffer.from(bytes.buffer);
    if (!bytes.length) this.#ended = true;
    if (this.#ended) this.pause();
    if (chunk.length && this.listenerCount("readable")) this.#held.push(chunk);
    if (chunk.length) this.emit("data", chunk);
    this.emit("readable");
    if (this.#ended) (this.emit("end"), this.emit("close"));
  };

  on(name, listener) {
    if (name === "data" || name === "readable") this.resume();
    return super.on(name, listener);
  }

  read() {
    return this.#held.shift() ?? null;
  }

  setEncoding(encoding) {
    this.#decoder = new TextDecoder(encoding === "ascii" ? "utf8" : encoding, { ignoreBOM: true });
    return this;
  }

  resume() {
    if (!this.#ended) loop.readers.set(0, this.#take);
    return this;
  }

  pause() {
    loop.readers.delete(0);
    return this;
  }

  pipe(sink) {
    this.on("data", (chunk) => sink.write(chunk));
    return sink;
  }

  async *[Symbol.asyncIterator]() {
    while (!this.#ended || this.#held.length) {
      if (!this.#held.length) await EventEmitter.once(this, "readable");
      this.pause();
      yield* this.#held.splice(0);
    }
  }
}

return new Input();
