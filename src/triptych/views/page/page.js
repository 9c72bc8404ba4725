// Keeps the settings of the whole page, and connects its controls.

const KINDS = { encoder: "Encoder", decoder: "Decoder", cross: "Cross-attention" };
const SWITCHES = ["words", "text", "linked"];

const models = JSON.parse(byId("data").textContent);
const maps = models.flatMap((model) => model.maps);
const sheet = document.querySelector("main");
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const view = {};
const panels = models.map((model, number) => new Panel(model, number, view, choose));

// ---- What this input allows

const hasWords = maps.some((map) => [map.queries, map.keys].some((axis) => axis.words.length < axis.tokens.length));
const hasSinks = maps.some((map) => map.sinks.includes(true));
const hasPrefix = maps.some((map) => map.kind === "cross" && map.keys.tokens[0].isControl);
const shapes = models.map((model) => JSON.stringify(model.maps.map((map) => [map.kind, map.layers, map.heads])));
const isAlike = shapes[0] === shapes[1];
const switchIf = (isAllowed) => (isAllowed ? [false, true] : []);
const OPTIONS = {
  kind: [...new Set(maps.map((map) => map.kind))],
  words: switchIf(hasWords),
  text: switchIf(hasSinks),
  linked: switchIf(isAlike),
  sort: Object.keys(SCORES).filter((name) => maps.some((map) => name in map.scores)),
  method: Object.keys(METHOD_NOTES),
};
const OPENING = { kind: OPTIONS.kind[0], words: false, text: hasPrefix, linked: isAlike, sort: "", method: "" };

// ---- Changes

function say(text) {
  byId("said").textContent = text;
}

/** Applies a choice in one panel. The other follows to the same place in the input and, if linked, the same head. */
function choose(panel, choice, method) {
  Object.assign(panel.choice, choice);
  const other = panels[1 - panel.number];
  if ("token" in choice) {
    panel.choice.unmatched = "";
    other?.follow(panel);
  }
  if (view.linked) Object.assign(other.choice, { layer: panel.choice.layer, head: panel.choice.head });
  view.method = method ?? view.method;
  for (const each of panels) method ? each.answer.show() : each.showChosen();
  writeAddress(view, panels, OPENING);
}

function set(settings) {
  Object.assign(view, settings);
  if (view.linked) Object.assign(panels[1].choice, { layer: panels[0].choice.layer, head: panels[0].choice.head });
  render();
  writeAddress(view, panels, OPENING);
}

function render() {
  const chosen = document.documentElement.dataset.theme ?? (darkSystem.matches ? "dark" : "light");
  view.theme = sheet.classList.contains("paper") ? "light" : chosen;
  for (const name of SWITCHES) Object.assign(byId(name), { checked: view[name], hidden: !OPTIONS[name].length });
  const sinks = ({ map }) => (map.kind === "decoder" ? ["the first token"] : [...(hasPrefix ? ["the prefix"] : []), "control tokens"]);
  byId("text-name").textContent = `Leave out ${listed(new Set(panels.flatMap(sinks)))}`;
  byId("kinds").querySelectorAll("input")[OPTIONS.kind.indexOf(view.kind)].checked = true;
  byId("sort").value = view.sort;
  for (const panel of panels) panel.render();
}

function openAddress() {
  readAddress(view, panels, OPTIONS, OPENING);
  render();
}

// ---- Start

arrange(sheet, panels);
byId("kinds").append(...OPTIONS.kind.map((kind) => radio("kind", KINDS[kind], () => set({ kind }))));
byId("kinds").hidden = maps.length === models.length;
byId("sort").append(new Option("layer", ""), ...OPTIONS.sort.map((name) => new Option(SCORES[name][0], name)));
byId("sort").hidden = !OPTIONS.sort.length;
byId("sort").addEventListener("change", (event) => set({ sort: event.target.value }));
for (const name of SWITCHES) byId(name).addEventListener("change", (event) => set({ [name]: event.target.checked }));

// A notebook's frame has no address of its own.
byId("link").hidden = location.protocol === "about:";
byId("link").addEventListener("click", async () => {
  writeAddress(view, panels, OPENING);
  const isCopied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
  const local = location.protocol === "file:" ? " It opens for others once this file is on the web, under its new address." : "";
  say(isCopied ? `The link to this view is copied.${local}` : `The link to this view is ${location.href}`);
});
byId("save").addEventListener("click", () => {
  savePicture(sheet, panels).then(
    (name) => say(`The picture is ${name}`),
    () => say("This browser cannot draw the picture: print the page to a PDF instead."),
  );
});
byId("theme").addEventListener("click", () => {
  document.documentElement.dataset.theme = view.theme === "dark" ? "light" : "dark";
  render();
});
darkSystem.addEventListener("change", render);
addEventListener("hashchange", openAddress);
// A notebook's frame gets no "resize" for its first size, which can come after this script. An empty element has the
// page's width, and no height that drawing could change.
new ResizeObserver(() => panels.forEach((panel) => panel.matrix.resize())).observe(document.body.appendChild(element("div")));
addEventListener("beforeprint", () => {
  sheet.classList.add("paper", "printed");
  render();
  paginate(sheet, panels);
});
addEventListener("afterprint", () => {
  sheet.classList.remove("paper", "printed");
  unpaginate(sheet);
  render();
});

openAddress();
