// Text from the model or the server only ever becomes text nodes. The page's policy forbids parsing any as HTML.

const MAX_IMAGE_BYTES = 1 << 20; // a larger image is shrunk, since every turn sends them all again
const MAX_IMAGE_SIDE = 1600;

const $ = (id) => document.getElementById(id);
const prompt = $("prompt");

let messages = [];
let running = null; // the AbortController of the answer being written

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showError(text) {
  $("error").textContent = text;
}

// The server

async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "Content-Type": "application/json" };
    // A header is bytes, and the server compares those of UTF-8.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Check that it is running, and send again.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    sessionStorage.removeItem("key");
    sessionStorage.setItem("key", await askForKey(Boolean(key)));
  }
}

function askForKey(refused) {
  const dialog = $("unlock");
  $("unlock-note").textContent = refused
    ? "That key was not accepted. Try another."
    : "Enter the one given to --api-key. It is kept until you close this tab.";
  $("key").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve, reject) => {
    const closed = () =>
      dialog.returnValue
        ? resolve($("key").value.trim())
        : reject(new Error("This server needs an API key. Send a message to be asked for it again."));
    dialog.addEventListener("close", closed, { once: true });
  });
}

async function showModel() {
  const { data } = await (await request("v1/models")).json();
  $("model").textContent = data[0].id;
  document.title = `${data[0].id} · lowbit`;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// An answer

/** Prose and fenced code, in order. Only code has a `language`. */
function blocksOf(text) {
  const blocks = [{ lines: [] }];
  for (const line of text.split("\n")) {
    const block = blocks.at(-1);
    const [, fence, language] = line.match(/^\s*(`{3,})([^`]*)$/) ?? [];
    if (fence && !block.fence) blocks.push({ fence, language: language.trim(), lines: [] });
    else if (fence?.startsWith(block.fence) && !language.trim()) blocks.push({ lines: [] });
    else block.lines.push(line);
  }
  return blocks.map(({ language, lines }) => ({
    language,
    text: language === undefined ? lines.join("\n").trim() : lines.join("\n"),
  }));
}

function codeBlock() {
  const code = element("pre", {});
  const copy = element("button", { hidden: !navigator.clipboard }, "Copy");
  copy.onclick = async () => {
    await navigator.clipboard.writeText(code.textContent);
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  };
  return element("figure", {}, element("figcaption", {}, element("span", {}), copy), code);
}

/** Adds to the node's text where it can, which keeps the reader's selection. */
function setText(node, text) {
  const shown = node.firstChild;
  if (shown && text.startsWith(shown.data)) shown.appendData(text.slice(shown.length));
  else node.textContent = text;
}

class Answer {
  content = "";
  reasoning = "";
  #tokens = 0;
  #first = null; // when the first text came, and how many tokens it held
  #latest = 0;
  #ending = "";
  #frame = 0;
  #thought = element("p", { dir: "auto" });
  #thinking = element("details", { hidden: true, open: true }, element("summary", {}, "Thinking"), this.#thought);
  #body = element("div", { className: "answer" });
  #pace = element("p", { className: "pace" });
  node = element("article", { className: "assistant", ariaBusy: "true" }, this.#thinking, this.#body, this.#pace);

  add({ choices: [choice], usage }) {
    const { content, reasoning } = choice?.delta ?? {};
    if (content && !this.content) this.#thinking.open = false;
    this.content += content ?? "";
    this.reasoning += reasoning ?? "";
    this.#tokens = usage?.completion_tokens ?? this.#tokens;
    this.#latest = performance.now();
    if (content || reasoning) this.#first ??= { time: this.#latest, tokens: this.#tokens };
    if (choice?.finish_reason === "length") this.#ending = "cut off at the length limit";
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  end(ending) {
    this.#ending = ending || this.#ending;
    this.node.ariaBusy = "false";
    this.#draw();
  }

  #draw() {
    this.#frame = 0;
    const scroller = $("scroller");
    const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
    this.#thinking.hidden = !this.reasoning;
    setText(this.#thought, this.reasoning);

    const blocks = blocksOf(this.content);
    while (this.#body.children.length > blocks.length) this.#body.lastChild.remove();
    blocks.forEach(({ language, text }, index) => {
      const isCode = language !== undefined;
      const node = this.#body.children[index] ?? this.#body.appendChild(isCode ? codeBlock() : element("p", { dir: "auto" }));
      if (isCode) setText(node.querySelector("span"), language);
      setText(isCode ? node.lastChild : node, text);
    });

    const rate = this.#first && (1000 * (this.#tokens - this.#first.tokens)) / (this.#latest - this.#first.time);
    const facts = [
      this.#tokens && `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"}`,
      Number.isFinite(rate) && rate && `${rate.toFixed(1)} tokens/s`,
      this.#ending,
    ];
    this.#pace.textContent = facts.filter(Boolean).join(" · ");
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }
}

// A turn

async function send() {
  const text = prompt.value.trim();
  const attachments = [...$("attachments").children];
  if (running || !(text || attachments.length)) return;
  const urls = attachments.map((button) => button.firstChild.src);
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const message = { role: "user", content: urls.length ? [...parts, { type: "text", text }] : text };
  const images = urls.map((src) => element("img", { src, alt: "Attached image" }));
  const question = element("article", { className: "user" }, ...images, element("p", { dir: "auto" }, text));
  const answer = new Answer();
  const conversation = messages;
  const { signal } = (running = new AbortController());

  $("log").append(question, answer.node);
  $("attachments").replaceChildren();
  prompt.value = "";
  showError("");
  refreshComposer();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  let ending = "";
  try {
    const body = JSON.stringify({
      messages: [...conversation, message],
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true },
    });
    const response = await request("v1/chat/completions", { method: "POST", body, signal });
    if (!$("model").textContent) showModel().catch((error) => showError(error.message));
    for await (const event of events(response)) answer.add(event);
  } catch (error) {
    ending = signal.aborted ? "stopped" : "interrupted";
    if (!signal.aborted) showError(error.message);
  }
  answer.end(ending);
  if (answer.content || answer.reasoning || !ending) {
    conversation.push(message, { role: "assistant", content: answer.content });
  } else if (conversation === messages) {
    // Nothing came of it, so the message goes back to be changed or sent again.
    question.remove();
    answer.node.remove();
    prompt.value = [text, prompt.value].filter(Boolean).join("\n");
    $("attachments").prepend(...attachments);
  }
  running = null;
  refreshComposer();
}

function refreshComposer() {
  if ([$("send"), $("stop")].includes(document.activeElement)) prompt.focus();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("send").disabled = !prompt.value.trim() && !$("attachments").children.length;
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

// Images

async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_IMAGE_BYTES && /^image\/(png|jpeg|webp)$/.test(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, MAX_IMAGE_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height); // JPEG has no transparency
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

async function attach(files) {
  showError("");
  for (const file of [...files]) {
    try {
      const image = element("img", { src: await dataUrlOf(file), alt: "" });
      const button = element("button", { type: "button", title: "Remove", ariaLabel: `Remove ${file.name}` }, image);
      button.onclick = () => {
        button.remove();
        prompt.focus();
        refreshComposer();
      };
      $("attachments").append(button);
    } catch {
      showError(`${file.name} cannot be read as an image. Attach a PNG, JPEG or WebP file.`);
    }
  }
  refreshComposer();
}

// Controls

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
prompt.oninput = window.onresize = refreshComposer;
prompt.onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter adds a line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  send();
};
$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
$("new").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  showError("");
  prompt.focus();
};
$("cancel").onclick = () => $("unlock").close();

$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
document.onpaste = ({ clipboardData: { files, types } }) => {
  // Office programs add a picture of the text that was copied.
  if (files.length && !(types.includes("text/html") && types.includes("text/plain"))) attach(files);
};
document.ondragover = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attach(event.dataTransfer.files);
};

// An error, an image or a phone's keyboard takes room from the top of the conversation, not from its end.
let height = $("scroller").clientHeight;
new ResizeObserver(([{ target }]) => {
  target.scrollTop += Math.max(0, height - target.clientHeight);
  height = target.clientHeight;
}).observe($("scroller"));

const { dataset } = document.documentElement;
dataset.theme = localStorage.getItem("theme") ?? "";
$("theme").onclick = () => {
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = dark ? "light" : "dark"));
};

refreshComposer();
showModel().catch((error) => showError(error.message));
