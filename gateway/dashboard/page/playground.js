// The box that tries a prompt, a schema or a tool, with or without a picture.
"use strict";

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

const playground = {
  form: byId("question"),
  running: null, // the AbortController of the answer that is arriving
  model: null, // the server's own
  picture: null, // the promise of its data URL
  listed: false, // whether the list of models is of the server that answers now

  start() {
    this.form.addEventListener("change", () => this.showMode());
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.running ? this.running.abort() : this.send();
    });
    this.form.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
        event.preventDefault();
        if (!this.running) this.form.requestSubmit();
      }
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.running?.abort();
    });
    byId("models").addEventListener("focus", () => this.listModels());
    this.showMode();

    byId("picture").addEventListener("change", (event) => this.setPicture(event.target.files));
    byId("remove-picture").addEventListener("click", () => {
      this.setPicture(new DataTransfer().files);
      byId("picture").focus();
    });
    for (const kind of ["paste", "dragover", "drop"]) {
      this.form.addEventListener(kind, (event) => {
        const { types, files } = event.clipboardData ?? event.dataTransfer;
        // Office programs put a picture of copied text beside the text.
        const isText = kind === "paste" && types.includes("text/rtf");
        if (byId("picture-field").hidden || !types.includes("Files") || isText) return;
        event.preventDefault();
        if (files.length) this.setPicture(files);
      });
    }
  },

  offerPictures(offered) {
    // One that is chosen stays in sight while a worker restarts.
    byId("picture-field").hidden = !offered && !this.picture;
  },

  async setPicture([file]) {
    const chosen = new DataTransfer();
    if (file) chosen.items.add(file);
    byId("picture").files = chosen.files;
    byId("remove-picture").hidden = !file;
    byId("preview").replaceChildren();
    const picture = (this.picture = file ? dataUrl(file) : null);
    const src = await picture?.catch(() => null); // sending reports the failure
    if (src && picture === this.picture) {
      byId("preview").append(Object.assign(new Image(), { src, alt: "The chosen picture" }));
    }
  },

  showMode() {
    for (const mode of ["schema", "tool"]) {
      byId(`${mode}-field`).hidden = this.form.elements.mode.value !== mode;
    }
  },

  // The server lists its models only once it has a worker.
  follow(model, hasWorker) {
    if (model !== this.model) {
      show(byId("models"), new Option(model, model));
      [this.model, this.listed] = [model, false];
    }
    if (hasWorker && !this.listed) this.listModels();
  },

  // Adapters come and go.
  async listModels() {
    const list = await api.get("/v1/models").catch(() => null);
    if (!list) return;
    const select = byId("models");
    const chosen = select.value;
    show(select, ...list.data.map((model) => new Option(model.id, model.id)));
    if (list.data.some((model) => model.id === chosen)) select.value = chosen;
    this.listed = true;
  },

  async body() {
    const text = byId("prompt").value;
    const url = await this.picture;
    const content = url ? [{ type: "image_url", image_url: { url } }, { type: "text", text }] : text;
    const body = {
      model: byId("models").value || null,
      messages: [{ role: "user", content }],
      max_tokens: byId("max-tokens").valueAsNumber, // an empty field is NaN, which is sent as null
      temperature: byId("temperature").valueAsNumber,
      stream: true,
      stream_options: { include_usage: true },
    };
    const mode = this.form.elements.mode.value;
    if (mode === "schema") {
      const json_schema = { name: "answer", schema: this.parsed("schema") };
      body.response_format = { type: "json_schema", json_schema };
    } else if (mode === "tool") {
      // People paste a function, a tool around it, or a list of either.
      const tools = [this.parsed("tool")].flat();
      body.tools = tools.map((one) => (one?.function ? one : { type: "function", function: one }));
      Object.assign(body, { tool_choice: "required", parallel_tool_calls: false });
    }
    return JSON.stringify(body);
  },

  parsed(id) {
    try {
      return JSON.parse(byId(id).value);
    } catch (error) {
      throw new Error(`The ${id} is not JSON: ${error.message}`);
    }
  },

  clear() {
    for (const part of byId("answer").children) part.replaceChildren();
  },

  async send() {
    this.clear();
    this.running = new AbortController();
    this.form.noValidate = true; // or an emptied field would keep Stop from working
    show(byId("send"), "Stop");
    show(byId("outcome"), "Waiting for the answer…");
    try {
      show(byId("outcome"), await this.receive(await this.body(), this.running.signal));
    } catch (error) {
      const stopped = this.running.signal.aborted;
      show(byId("outcome"), stopped ? "Stopped." : "");
      show(byId("problem"), stopped ? "" : error.message);
    }
    this.running = null;
    this.form.noValidate = false;
    show(byId("send"), "Send");
  },

  // Shows the answer as it comes, and returns a line about it.
  async receive(body, signal) {
    const began = performance.now();
    const elapsed = () => (performance.now() - began) / 1000;
    const answer = byId("answer");
    let first, reason, usage;
    for await (const event of api.stream("/v1/chat/completions", body, signal)) {
      first ??= elapsed();
      usage = event.usage ?? usage;
      const following = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 8;
      for (const { delta, finish_reason } of event.choices) {
        reason = finish_reason ?? reason;
        if (delta.reasoning) byId("reasoning").append(delta.reasoning);
        if (delta.content) byId("content").append(delta.content);
        for (const { function: call } of delta.tool_calls ?? []) {
          byId("calls").append(call.name ? `${call.name} ` : "", call.arguments ?? "");
        }
      }
      if (following) answer.scrollTop = answer.scrollHeight;
    }
    return [
      `Finished: ${reason}`,
      `${format.number(usage.prompt_tokens)} tokens in, ${format.number(usage.completion_tokens)} out`,
      `first after ${format.seconds(first)}, last after ${format.seconds(elapsed())}`,
    ].join(" · ");
  },
};
