// Draws one group of the graph after one pass. The address names both, so Back folds it again.
// Names from the user's code only ever go into textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const { passes, layouts, shared } = JSON.parse(byId("data").textContent);
const MARGIN = 16;
// A picture opens no smaller than this, so that its text can be read.
const LEGIBLE_ZOOM = 0.7;
let size, zoom;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function go(pass, place) {
  const pairs = [["pass", pass.name], ...place.map((part) => ["in", part])];
  location.hash = new URLSearchParams(pairs);
}

function onActivate(element, action) {
  element.onclick = action;
  element.onkeydown = (event) => event.key === "Enter" && action();
}

// A pass may lack the group that is asked for. Then it shows the nearest one around it.
function nearestView(pass, place) {
  const around = pass.views
    .map((index) => shared[index])
    .filter((view) => view.place.every((part, depth) => part === place[depth]));
  return around.reduce((a, b) => (b.place.length > a.place.length ? b : a));
}

function show() {
  const address = new URLSearchParams(location.hash.slice(1));
  const pass = passes.find(({ name }) => name === address.get("pass")) ?? passes.at(-1);
  const view = nearestView(pass, address.getAll("in"));
  showPasses(pass, address.getAll("in"));
  showTrail(pass, view.place);
  byId("details").hidden = true;
  draw(pass, view);
}

function showPasses(current, place) {
  byId("passes").replaceChildren();
  passes.forEach((pass) => {
    const added = pass.newNodes.length;
    const attributes = {
      class: pass.isIdle ? "idle" : "",
      title: `${pass.nodes} nodes, ${added} of them new`,
      "aria-current": pass === current,
    };
    const button = add(byId("passes"), "button", attributes, pass.name);
    if (added) add(button, "small", {}, `+${added}`);
    button.onclick = () => go(pass, place);
  });
}

function showTrail(pass, place) {
  byId("trail").replaceChildren();
  ["step", ...place].forEach((part, depth) => {
    add(byId("trail"), "button", {}, part).onclick = () => go(pass, place.slice(0, depth));
  });
}

function showDetails(box, { name, details }) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  box.classList.add("chosen");
  const list = byId("details");
  list.replaceChildren();
  const rows = Object.entries(details).map(([key, index]) => [key, shared[index]]);
  for (const [key, text] of [["node", name], ...rows]) {
    add(list, "dt", {}, key);
    add(list, "dd", {}, text);
  }
  list.hidden = false;
}

function draw(pass, view) {
  const layout = layouts[view.layout];
  const drawing = byId("drawing");
  drawing.replaceChildren();
  view.frames.forEach(([title, place], index) => {
    const [x, y, width, height] = layout.frames[index];
    const frame = add(drawing, "g", { class: "frame", tabindex: 0 });
    add(frame, "rect", { class: "shape", x, y, width, height, rx: 6 });
    add(frame, "text", { x: x + 8, y: y + 16 }, title);
    onActivate(frame, () => go(pass, place));
  });
  // Nearly every node feeds a later phase, so those arrows stay in the background.
  const isInOtherPhase = (index) => {
    const [kind, , , { place }] = shared[view.boxes[index]];
    return kind === "neighbour" && view.place.length > 1 && place[0] !== view.place[0];
  };
  const arrows = layout.arrows.map(([tail, head, d]) => {
    const ends = [tail, head];
    const classes = ends.some(isInOtherPhase) ? "arrow distant" : "arrow";
    return { ends, path: add(drawing, "path", { class: classes, d }) };
  });
  const light = (index) =>
    arrows.forEach(({ ends, path }) => path.classList.toggle("lit", ends.includes(index)));
  const marked = new Set([...pass.newNodes, ...pass.changedGroups.map((p) => JSON.stringify(p))]);
  view.boxes.forEach((label, index) => {
    const [kind, , , rest] = shared[label];
    const isNew = kind !== "neighbour" && marked.has(rest.name ?? JSON.stringify(rest.place));
    const box = drawBox(drawing, shared[label], layout.boxes[index], isNew);
    box.onmouseenter = () => light(index);
    box.onmouseleave = () => light(null);
    onActivate(box, () => (rest.place ? go(pass, rest.place) : showDetails(box, rest)));
  });
  size = layout.size.map((length) => length + 2 * MARGIN);
  byId("picture").setAttribute("viewBox", [-MARGIN, -MARGIN, ...size].join(" "));
  setZoom(Math.max(fittingZoom(), LEGIBLE_ZOOM));
  byId("canvas").scrollTo((size[0] * zoom - byId("canvas").clientWidth) / 2, 0);
}

function drawBox(parent, [kind, title, note, rest], [x, y, width, height], isNew) {
  const classes = ["box", kind, rest.colour, rest.inserted && "inserted", rest.input && "input"];
  const box = add(parent, "g", {
    class: classes.filter(Boolean).join(" "),
    transform: `translate(${x} ${y})`,
    tabindex: 0,
  });
  const rx = rest.inserted || kind === "neighbour" ? height / 2 : 4;
  add(box, "title", {}, rest.name ?? rest.place.join(" / "));
  add(box, "rect", { class: "shape", width, height, rx });
  add(box, "text", { class: "title", x: width / 2, y: 16 }, title);
  add(box, "text", { class: "note", x: width / 2, y: title ? 29 : 14 }, note);
  if (rest.colours) drawShares(box, rest.colours, width);
  if (isNew) add(box, "circle", { class: "dot", cx: width - 3, cy: 3, r: 5 });
  return box;
}

// A bar that shows how many of a group's nodes have each dtype.
function drawShares(box, counts, boxWidth) {
  const total = Object.values(counts).reduce((a, b) => a + b);
  let x = 6;
  for (const [colour, count] of Object.entries(counts).sort()) {
    const width = ((boxWidth - 12) * count) / total;
    add(box, "rect", { class: `share ${colour}`, x, y: 35, width, height: 11 });
    x += width;
  }
}

function fittingZoom() {
  const { width, height } = byId("canvas").getBoundingClientRect();
  return Math.min((width - 1) / size[0], (height - 1) / size[1], 1.25);
}

function setZoom(factor) {
  zoom = factor;
  byId("picture").setAttribute("width", size[0] * zoom);
  byId("picture").setAttribute("height", size[1] * zoom);
}

byId("zoom-in").onclick = () => setZoom(zoom * 1.25);
byId("zoom-out").onclick = () => setZoom(zoom / 1.25);
byId("zoom-fit").onclick = () => setZoom(fittingZoom());
window.onhashchange = show;
show();
