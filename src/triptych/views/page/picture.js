// Saves the view as a picture.

const PICTURE_SCALE = 2;

function slug(text, longest) {
  const characters = [...text.toLowerCase().replace(/[^\p{L}\p{M}\p{N}]+/gu, "-")];
  return characters.slice(0, longest).join("").replace(/^-|-$/g, "");
}

/** Names the file for what it shows, as in gpt2_decoder_layer-4-head-11_stands-5_rollout.png. */
function pictureName(panels) {
  const { view } = panels[0];
  const names = panels.map(({ model }) => slug(model.name.split(" · ")[0].split("/").at(-1), 24));
  const heads = panels.map((panel) => slug(panel.headName(panel.choice), 44));
  const [{ model, map, weights, query }] = panels;
  const name = slug(nameOf(model, weights.queries.items[query]), 16);
  const token = model.grid ? name : slug(`${name} ${weights.queries.members[query][0]}`);
  const method = panels.map((panel) => panel.answer.attribution?.method).find(Boolean);
  const parts = [...names, map.kind, ...new Set(heads), token, view.words && "words", view.text && "rest", method];
  return `${parts.filter(Boolean).join("_")}.png`;
}

/** Lays the view out again, on white and out of sight, and returns that as an SVG image with its size. */
function asImage(sheet, panels) {
  const view = { ...panels[0].view, theme: "light" };
  const copies = panels.map(({ model, number, choices }) => Object.assign(new Panel(model, number, view), { choices }));
  const [copy, backstage] = [sheet.cloneNode(true), element("div", "backstage")];
  copy.querySelector(".controls").remove();
  copy.classList.add("paper", "saved");
  arrange(copy, copies);
  document.body.appendChild(backstage).append(copy);
  for (const panel of copies) panel.render();
  const size = { width: copy.offsetWidth, height: copy.offsetHeight };
  backstage.remove();
  const svg = shape("svg", size, shape("foreignObject", size, byId("style").cloneNode(true), copy));
  // XML has no place for control characters or half a surrogate pair, which a label or a name may hold.
  const text = new XMLSerializer().serializeToString(svg).toWellFormed().replace(/[\0-\x08\v\f\x0e-\x1f\ufffe\uffff]/g, "\ufffd");
  return { address: `data:image/svg+xml,${encodeURIComponent(text)}`, ...size };
}

/** Returns the name of the file. */
async function savePicture(sheet, panels) {
  const [{ address, width, height }, name] = [asImage(sheet, panels), pictureName(panels)];
  const image = Object.assign(new Image(), { src: address });
  await image.decode();
  const canvas = Object.assign(element("canvas"), { width: PICTURE_SCALE * width, height: PICTURE_SCALE * height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  pen.fillRect(0, 0, canvas.width, canvas.height); // The sheet may end within its last row of pixels.
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  const href = URL.createObjectURL(await new Promise((done) => canvas.toBlob(done)));
  Object.assign(element("a"), { href, download: name }).click();
  return name;
}
