const EventEmitter = use("events");

class Interface extends EventEmitter {
  closed = false;
  #decoder = new (use("buffer").TextDecoder)("utf8", { ignoreBOM: true });
  #partial = "";
  #answer = null;
  #prompt;

  constructor(first, output) {
    super();
    const options = first.input ? first : { input: first, output };
    ({ input: this.input, output: this.output, prompt: this.#prompt = "> " } = options);
    this.input.on("data", this.#take).on("end", this.#finish);
  }

  #take = (chunk) => {
    const lines = (
      typeof chunk === "string" ? chunk : this.#decoder.decode(chunk, { stream: true })
    ).split("\n");
    lines[0] = this.#partial + lines[0];
    this.#partial = lines.pop();
    for (const line of lines) this.#deliver(line.endsWith("\r") ? line.slice(0, -1) : line);
  };

  #finish = () => {
    if (this.#partial && !this.closed) this.#deliver(this.#partial);
    this.close();
  };

  #deliver(line) {
    const answer = this.#answer;
    this.#answer = null;
    answer ? answer(line) : this.emit("line", line);
  }

  question(query, answer) {
    if (!answer) return new Promise((resolve) => this.question(query, resolve));
    this.output?.write(query);
    this.#answer = answer;
  }

  setPrompt(prompt) {
    this.#prompt = prompt;
  }

  prompt() {
    this.output?.write(this.#prompt);
  }

  close() {
    if (this.closed) return;
    this.closed = true;
    this.input.off("data", this.#take).pause?.();
    this.emit("close");
  }

  [Symbol.asyncIterator]() {
    const lines = [];
    let wake;
    this.on("line", (line) => (lines.push(line), wake?.())).on("close", () => wake?.());
    return async function* () {
      while (lines.length || !this.closed) {
        if (!lines.length) await new Promise((resolve) => (wake = resolve));
        for (const line of lines.splice(0)) yield line;
      }
    }.call(this);
  }
}

const readline = { Interface, createInterface: (...args) => new Interface(...args) };
return { ...readline, promises: readline };
