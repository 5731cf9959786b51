// Plays the schedule that film.py describes. Text from it is only ever set as text.
"use strict";

const LABEL_ROOM = 90; // Pixels for one and a half of the widest time label, and a gap.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function scaled(value, step, units) {
  let power = 0;
  for (; Math.round(value) >= step && power + 1 < units.length; power++) value /= step;
  return `${Number(value.toPrecision(3))} ${units[power]}`;
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const seconds = (value) => (value ? scaled(value * 1e9, 1000, ["ns", "\u00b5s", "ms", "s"]) : "0");

async function unpack() {
  const packed = Uint8Array.from(atob(byId("data").textContent), (c) => c.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

// What the links carry. Frames count from 1; frame 0 is the start.
class Traffic {
  constructor(links) {
    Object.assign(this, links);
  }

  message(frame, link) {
    const at = (frame - 1) * this.pairs.length + link;
    if (!frame || !this.size[at]) return null;
    return { bytes: this.sizes[this.size[at]], start: this.start[at], end: this.start[at] + this.length[at] };
  }

  messages(frame) {
    return this.pairs.map((_, link) => this.message(frame, link));
  }

  // At the start, each link's share of the whole time; in a round, its load beside the heaviest.
  shares(frame) {
    if (!frame) return this.load;
    const times = this.messages(frame).map((m, link) => (m ? m.bytes / this.bandwidth[link] : 0));
    const most = Math.max(...times) || 1;
    return times.map((time) => time / most);
  }

  span(frame) {
    const sent = this.messages(frame).filter(Boolean);
    return sent.length ? [Math.min(...sent.map((m) => m.start)), Math.max(...sent.map((m) => m.end))] : null;
  }
}

// How many inputs each chip has of each sampled element.
class Holdings {
  constructor(held, chips) {
    Object.assign(this, held);
    this.rows = new Map(chips.map((chip, row) => [chip, row * held.labels.length]));
    this.counts = new Uint32Array(held.whole.length);
    this.frame = -1;
    const cells = held.labels.length;
    this.columns = cells <= 6 ? cells : Math.ceil(Math.sqrt(cells));
  }

  seek(frame) {
    if (frame < this.frame) {
      this.counts.fill(0);
      this.frame = -1;
    }
    while (this.frame < frame) {
      const { skip, count } = this.changes[++this.frame];
      let at = 0;
      skip.forEach((step, i) => (this.counts[(at += step)] = count[i]));
    }
  }

  cells(chip) {
    return this.labels.map((label, i) => {
      const count = this.counts[this.rows.get(chip) + i];
      const whole = this.whole[this.rows.get(chip) + i];
      const partial = `held${count && 1 + Math.ceil((4 * Math.log(count)) / Math.log(whole))}`;
      return { label, count, whole, shade: count > whole ? "excess" : count === whole ? "whole" : partial };
    });
  }
}

class Mesh {
  constructor(onChoose) {
    this.svg = document.querySelector(".mesh");
    this.wires = [...this.svg.querySelectorAll(".wire")];
    this.chips = [...this.svg.querySelectorAll(".chip:not(.failed)")].map((box) => ({
      box,
      number: Number(box.dataset.chip),
      x: box.x.baseVal.value,
      y: box.y.baseVal.value,
      side: box.width.baseVal.value,
    }));
    this.svg.classList.add("live");
    for (const { box, number } of this.chips) box.addEventListener("click", () => onChoose(number));
  }

  show(shares, holdings, chosen) {
    this.wires.forEach((wire, i) => wire.setAttribute("class", `wire load${Math.min(5, Math.ceil(5 * shares[i]))}`));
    for (const { box, number } of this.chips) box.classList.toggle("chosen", number === chosen);
    if (holdings) this.fill(holdings);
  }

  // Scrolls a zoomed picture so that the chip is in its middle.
  centre(chip) {
    const picture = byId("picture");
    const view = picture.getBoundingClientRect();
    const box = this.chips.find(({ number }) => number === chip)?.box.getBoundingClientRect();
    if (!box) return;
    picture.scrollBy(box.x - view.x + (box.width - view.width) / 2, box.y - view.y + (box.height - view.height) / 2);
  }

  // One path for each shade: thousands of rectangles would make playing slow.
  fill(holdings) {
    const outlines = {};
    const [inset, heading] = [4, 17];
    const { columns, labels } = holdings;
    const gap = labels.length > 16 ? 0 : 1;
    for (const { number, x, y, side } of this.chips) {
      const width = (side - 2 * inset + gap) / columns;
      const height = (side - heading - inset + gap) / Math.ceil(labels.length / columns);
      holdings.cells(number).forEach(({ shade }, i) => {
        const corner = [x + inset + (i % columns) * width, y + heading + Math.floor(i / columns) * height];
        outlines[shade] = `${outlines[shade] ?? ""}M${corner}h${width - gap}v${height - gap}h${gap - width}z`;
      });
    }
    const paths = Object.entries(outlines).map(([shade, outline]) => {
      const path = document.createElementNS(this.svg.namespaceURI, "path");
      path.setAttribute("class", shade);
      path.setAttribute("d", outline);
      return path;
    });
    this.svg.classList.add("filled");
    this.svg.querySelector(".held").replaceChildren(...paths);
  }
}

// A row for each link, with a bar for each message.
class Timeline {
  constructor(traffic, frames, onSeek) {
    Object.assign(this, { traffic, frames, canvas: byId("timeline"), left: 72, bottom: 22 });
    const lanes = [...new Set(traffic.lanes)].sort();
    const rank = (link) => lanes.indexOf(traffic.lanes[link]);
    this.order = traffic.pairs.map((_, link) => link).sort((a, b) => rank(a) - rank(b));
    this.row = Math.min(16, 240 / this.order.length);
    this.height = this.row * this.order.length;
    this.canvas.style.height = `${this.height + this.bottom}px`;
    this.canvas.addEventListener("mousemove", (event) => this.describe(this.under(event)));
    this.canvas.addEventListener("mouseleave", () => this.describe(null));
    this.canvas.addEventListener("click", (event) => onSeek(this.under(event).frame));
    const keys = [...new Set(frames.map((frame) => frame.kind))];
    const swatch = (kind) => element("i", { style: `background: var(--${kind})` });
    byId("kinds").append(...keys.map((kind) => element("span", {}, swatch(kind), kind)));
    this.describe(null);
  }

  x(tick) {
    return this.left + (tick / this.traffic.ticks) * (this.canvas.clientWidth - this.left - 2);
  }

  // The link under the pointer, and the frame of its nearest message.
  under({ offsetX, offsetY }) {
    const link = this.order[clamp(Math.floor(offsetY / this.row), 0, this.order.length - 1)];
    const distances = this.frames.map((_, i) => {
      const sent = this.traffic.message(i + 1, link);
      return sent ? Math.max(this.x(sent.start) - offsetX, offsetX - this.x(sent.end)) : Infinity;
    });
    return { link, frame: distances.indexOf(Math.min(...distances)) + 1 };
  }

  describe(at) {
    let words = "One row for each link in the picture. Point at a message, or click to go to its round.";
    if (at) {
      const { pairs, load, tick } = this.traffic;
      const sent = this.traffic.message(at.frame, at.link);
      words = `Link ${pairs[at.link].join(" \u2192 ")}, busy ${Math.round(100 * load[at.link])}% of the time.`;
      if (sent) {
        const when = `${seconds(sent.start * tick)} to ${seconds(sent.end * tick)}`;
        words += ` ${roundName(this.frames[at.frame - 1])}: ${bytes(sent.bytes)} from ${when}.`;
      }
    }
    byId("pointed").textContent = words;
  }

  // The bars are drawn once, to a backdrop that each frame copies.
  resize() {
    const ratio = devicePixelRatio;
    const size = { width: this.canvas.clientWidth * ratio, height: (this.height + this.bottom) * ratio };
    this.backdrop = element("canvas", size);
    Object.assign(this.canvas, size);
    const pen = this.backdrop.getContext("2d");
    pen.scale(ratio, ratio);
    this.frames.forEach(({ kind }, i) => {
      pen.fillStyle = colour(kind);
      this.bars(pen, i + 1);
    });
  }

  axes(pen) {
    const { lanes, pairs, ticks, tick } = this.traffic;
    Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: colour("quiet"), textBaseline: "top" });
    const label = (words, y) => pen.fillText(words, 0, y + 2, this.left - 6);
    this.order.forEach((link, row) => {
      if (this.row >= 12) label(pairs[link].join(" \u2192 "), row * this.row);
      else if (lanes[link] !== lanes[this.order[row - 1]]) {
        pen.fillRect(0, row * this.row, this.left - 6, 0.5);
        label(lanes[link] || "links", row * this.row + 1);
      }
    });
    const gaps = clamp(Math.floor((this.x(ticks) - this.left) / LABEL_ROOM), 1, 4);
    for (const share of Array.from({ length: gaps + 1 }, (_, i) => i / gaps)) {
      pen.textAlign = share === 0 ? "left" : share === 1 ? "right" : "center";
      pen.fillRect(this.x(share * ticks), this.height, 1, 4);
      pen.fillText(seconds(share * ticks * tick), this.x(share * ticks), this.height + 8);
    }
  }

  bars(pen, frame) {
    const gap = this.row > 4 ? 1.5 : 0;
    pen.beginPath();
    this.order.forEach((link, row) => {
      const sent = this.traffic.message(frame, link);
      if (!sent) return;
      const width = this.x(sent.end) - this.x(sent.start);
      pen.rect(this.x(sent.start), row * this.row, width > 5 ? width - 1 : width || 0.5, this.row - gap);
    });
    pen.fill();
  }

  show(frame) {
    const pen = this.canvas.getContext("2d");
    pen.reset();
    pen.globalAlpha = frame ? 0.45 : 1;
    if (this.backdrop.width) pen.drawImage(this.backdrop, 0, 0);
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { globalAlpha: 1, fillStyle: colour("load4") });
    this.bars(pen, frame);
    this.axes(pen);
  }
}

function roundName({ first, last }) {
  return first === last ? `Round ${first}` : `Rounds ${first}-${last}`;
}

function inspect(chip, frame, traffic, holdings) {
  byId("chip-name").textContent = `Chip ${chip}`;
  byId("chip").value = chip;
  if (holdings) {
    const cells = holdings.cells(chip);
    const box = ({ label, count, whole, shade }, i) => {
      const title = `${label}: ${count} of ${whole} input${whole > 1 ? "s" : ""}`;
      const digits = count < 10000 ? String(count) : `${Math.floor(count / 1000)}k`;
      return element("i", { className: i === holdings.blamed ? `${shade} blamed` : shade, title }, count ? digits : "");
    };
    byId("cells").classList.toggle("long", cells.some(({ whole }) => whole > 999));
    byId("cells").style.gridTemplateColumns = `repeat(${holdings.columns}, minmax(0, 1fr))`;
    byId("cells").replaceChildren(...cells.map(box));
    const whole = cells.filter(({ shade }) => shade === "whole").length;
    byId("holds").textContent = `Whole cells: ${whole} of ${cells.length}`;
  }
  const lines = traffic.pairs.flatMap(([src, dst], link) => {
    if (src !== chip) return [];
    if (!frame) return [`link to ${dst}: busy ${Math.round(100 * traffic.load[link])}%`];
    const sent = traffic.message(frame, link);
    return sent ? [`${bytes(sent.bytes)} over the link to ${dst}`] : [];
  });
  const shown = lines.length ? lines : ["sends nothing over the links shown"];
  byId("traffic").replaceChildren(...shown.map((line) => element("li", {}, line)));
}

class Player {
  constructor({ frames, links, chips, held, fault }) {
    for (const id of ["controls", "inspector", "timing"]) byId(id).hidden = false;
    byId("held-legend").hidden = !held;
    byId("timing").hidden = !links.pairs.length;
    this.frames = frames;
    this.traffic = new Traffic(links);
    this.holdings = held && new Holdings(held, chips);
    this.mesh = new Mesh((chip) => this.show(this.frame, chip));
    this.timeline = new Timeline(this.traffic, frames, (frame) => this.seek(frame));
    this.chip = this.mesh.chips[0]?.number;
    this.listen();
    this.timeline.resize();
    this.show(0);
    if (fault) this.pointAt(fault);
    this.followLink();
  }

  followLink() {
    const linked = Number(location.hash.match(/^#round=(\d+)$/)?.[1]);
    if (linked >= 0) this.seek(linked && this.frameOf(linked));
  }

  listen() {
    Object.assign(byId("scrub"), { max: this.frames.length, oninput: (e) => this.seek(Number(e.target.value)) });
    byId("back").onclick = () => this.seek(this.frame - 1);
    byId("next").onclick = () => this.seek(this.frame + 1);
    byId("play").onclick = () => (this.timer ? this.pause() : this.play());
    byId("zoom").onclick = () => this.zoom();
    const numbers = [...new Set(this.mesh.chips.map(({ number }) => number))].sort((a, b) => a - b);
    byId("chip").append(...numbers.map((number) => new Option(number)));
    byId("chip").onchange = (event) => {
      this.show(this.frame, Number(event.target.value));
      this.mesh.centre(this.chip);
    };
    addEventListener("hashchange", () => this.followLink());
    const keys = { ArrowLeft: "back", ArrowRight: "next", " ": "play" };
    addEventListener("keydown", (event) => {
      const native = event.target.closest(event.key === " " ? "button, select, pre" : "input, select, pre, .zoomed, .scroll");
      if (!keys[event.key] || native || event.altKey || event.metaKey || event.ctrlKey) return;
      event.preventDefault();
      byId(keys[event.key]).click();
    });
    const redraw = () => {
      this.timeline.resize();
      this.timeline.show(this.frame);
    };
    addEventListener("resize", redraw);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  }

  zoom() {
    const zoomed = byId("picture").classList.toggle("zoomed");
    byId("zoom").ariaPressed = zoomed;
    byId("picture").tabIndex = zoomed ? 0 : -1;
    this.mesh.centre(this.chip);
  }

  frameOf(round) {
    return this.frames.findIndex(({ last }) => round <= last) + 1 || this.frames.length;
  }

  // A fault without a round of its own shows at the end.
  pointAt({ chip, round }) {
    const drawn = this.mesh.chips.some(({ number }) => number === chip);
    const go = () => {
      this.pause();
      this.show(this.frameOf(round ?? Infinity), drawn ? chip : this.chip);
    };
    Object.assign(byId("to-fault"), { hidden: false, onclick: go });
    go();
  }

  play() {
    if (this.frame === this.frames.length) this.show(0);
    const step = () => (this.frame < this.frames.length ? this.show(this.frame + 1) : this.pause());
    this.timer = setInterval(step, clamp(12000 / this.frames.length, 50, 800));
    byId("play").textContent = "Pause";
  }

  pause() {
    this.timer = clearInterval(this.timer);
    byId("play").textContent = "Play";
  }

  seek(frame) {
    this.pause();
    this.show(clamp(frame, 0, this.frames.length));
  }

  show(frame, chip = this.chip) {
    Object.assign(this, { frame, chip });
    const now = this.frames[frame - 1];
    const span = this.traffic.span(frame)?.map((time) => seconds(time * this.traffic.tick));
    byId("scrub").value = frame;
    byId("now").textContent = now ? `${roundName(now)} of ${this.frames.at(-1).last}` : "Start";
    byId("about").textContent = now
      ? [now.about, span?.join(" to ")].filter(Boolean).join(" \u00b7 ")
      : "links are coloured by their load over the whole schedule";
    byId("load-legend").textContent = now
      ? "Links, from idle to the most loaded in this round."
      : "Links, from idle to busy all the time.";
    this.holdings?.seek(frame);
    this.mesh.show(this.traffic.shares(frame), this.holdings, chip);
    this.timeline.show(frame);
    if (chip !== undefined) inspect(chip, frame, this.traffic, this.holdings);
  }
}

function showPasses(stages) {
  const highlighted = (line) => {
    const [, before, opcode, rest, type] = line.match(/^(  %\S+ = )(\w+)(.*)( : \S+)$/) ?? [];
    return opcode ? [before, element("b", {}, opcode), rest, element("i", {}, type), "\n"] : [`${line}\n`];
  };
  const tabs = stages.map(({ name, text }, i) => {
    const unchanged = text === stages[i - 1]?.text;
    const tab = element("button", { role: "tab", className: unchanged ? "unchanged" : "" }, name);
    tab.onclick = () => {
      for (const other of tabs) other.ariaSelected = other === tab;
      byId("ir-text").replaceChildren(...text.split("\n").flatMap(highlighted));
      const note = i ? `after ${name}${unchanged ? ", which changed nothing" : ""}` : "before any pass";
      const special = { file: "as given; the passes that made it are not known", device: "the program that each chip's core runs" };
      byId("ir-note").textContent = special[name] ?? note;
    };
    return tab;
  });
  byId("passes").append(...tabs);
  byId("passes").hidden = stages.length < 2;
  byId("ir").hidden = false;
  tabs[stages.findLastIndex(({ name }) => name !== "device")].click();
}

unpack().then((data) => {
  showPasses(data.stages);
  if (data.frames.length) new Player(data);
  document.body.dataset.ready = "true";
});
