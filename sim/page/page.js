// Whatever comes from the user's program enters the document through textContent or fillText.
"use strict";

const $ = (id) => document.getElementById(id);
const { report, trace, sources } = JSON.parse($("data").textContent);
const CATEGORIES = {
  compute: ["compute", "#3b78d8"],
  backward: ["backward", "#2fa37a"],
  transfer: ["transfer", "#e8890c"],
  wait: ["waiting for peers", "#e8890c38"],
  stuck: ["never finishes", "#d9404c"],
};

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addKey(legend, name, color) {
  const key = add(legend, "span", "", "key");
  add(key, "i").style.background = color;
  key.append(name);
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function scaled(value, base, units) {
  const power = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log(value) / Math.log(base))));
  return `${Number((value / base ** power).toPrecision(3))} ${units[power]}`;
}
const bytesText = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const timeText = (microseconds) => scaled(microseconds, 1000, ["µs", "ms", "s"]);

function showTip(event, text) {
  const tip = Object.assign($("tip"), { hidden: !text, textContent: text });
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

function painter(canvas, width, height) {
  // Browsers refuse a canvas that is much taller.
  const ratio = Math.min(devicePixelRatio, 32000 / height);
  Object.assign(canvas, { width: width * ratio, height: height * ratio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  const ink = getComputedStyle(document.body).color;
  return {
    box: (color, ...place) => ((pen.fillStyle = color), pen.fillRect(...place)),
    text: (text, x, y, textAlign = "left") => Object.assign(pen, { fillStyle: ink, textAlign }).fillText(text, x, y),
  };
}

function showFindings() {
  const count = (severity) => report.findings.filter((one) => one.severity === severity).length;
  const found = ["error", "warning"].filter(count);
  const verdict = found.map((severity) => counted(count(severity), severity)).join(" and ");
  const checked = report.parity?.passed === false ? "Parity did not pass" : report.checked_calls || report.gloo_calls ? "No findings" : "Nothing was checked";
  const quiet = report.interrupted ? "Interrupted" : checked;
  const gloo = report.gloo_calls ? ` and ${counted(report.gloo_calls, "Gloo call")}` : "";
  const running = report.dry_run?.running_ranks.length ?? report.ranks;
  const ranks = (running < report.ranks ? `${running} of ` : "") + counted(report.ranks, "rank");
  const dry = report.dry_run ? "; a dry run, so no number was checked" : "";
  $("summary").textContent = `${verdict || quiet}: ${counted(report.checked_calls, "NCCL call")}${gloo} on ${ranks}${dry}`;
  $("summary").className = found[0] ?? (quiet === "No findings" ? "clean" : "warning");
  for (const notice of report.notices) add($("notices"), "li", notice);
  for (const group of report.unchecked_groups) add($("notices"), "li", `not checked: ${group}`);
  for (const one of report.silenced ?? []) add($("notices"), "li", `silenced: ${one}`);
  for (const one of report.excused ?? []) add($("notices"), "li", `excused: ${one}`);

  report.findings.forEach((finding, index) => {
    const card = add($("findings"), "article", "", `finding ${finding.severity}`);
    const [headline, ...rows] = finding.message.split("\n");
    const title = add(card, "h3");
    add(title, "span", finding.kind, "kind");
    title.append(" ", headline);
    const place = [report.worlds > 1 && finding.world && `world ${finding.world}`, finding.test].filter(Boolean);
    if (place.length) add(card, "p", `In ${place.join(", ")}`);
    const advice = rows.pop();
    add(card, "pre", rows.map((row) => row.replace(/^ {2}/, "")).join("\n"));
    if (advice) add(card, "p", advice.trim(), "advice");
    for (const excerpt of sources[index]) {
      const source = add(card, "div", "", "source");
      add(source, "p", `${excerpt.title}, ${excerpt.ranks}`, "note");
      const code = add(source, "pre");
      for (const [number, text] of excerpt.lines) {
        const line = add(code, "div", "", number === excerpt.line ? "blamed" : "");
        add(line, "span", number, "number");
        line.append(text);
      }
    }
    if (!finding.traceback) return;
    const details = add(card, "details");
    add(details, "summary", finding.kind === "stall" ? "Stacks" : "Traceback");
    add(details, "pre", finding.traceback);
  });
}

function readTrace() {
  const ranks = new Map(), streams = new Map(), devices = new Map();
  let end = 1;
  for (const event of trace?.traceEvents ?? []) {
    const rank = ranks.get(event.pid);
    if (event.ph === "X") {
      streams.get(event.tid).slices.push(event);
      end = Math.max(end, event.ts + event.dur);
    } else if (event.ph === "C") {
      const name = `${rank}, ${event.name.split(" ")[0]}`;
      if (!devices.has(name)) devices.set(name, []);
      devices.get(name).push([event.ts, event.args.bytes]);
    } else if (event.name === "process_name") {
      ranks.set(event.pid, event.args.name);
    } else if (event.name === "thread_name") {
      streams.set(event.tid, { rank, name: event.args.name, slices: [] });
    }
  }
  return { streams: [...streams.values()].filter((one) => one.slices.length), devices, end };
}

const run = readTrace();
const view = { from: 0, to: run.end, allStreams: run.streams.length <= 40, rows: [], dragged: null };
const LABELS = 190, AXIS = 22;
const plotWidth = () => $("time").clientWidth - LABELS;
const xOf = (time) => LABELS + ((time - view.from) / (view.to - view.from)) * plotWidth();
const timeAt = (x) => view.from + (Math.max(x - LABELS, 0) / plotWidth()) * (view.to - view.from);

// With many streams, a rank's side streams share one row until they are asked for.
function layOutRows() {
  const rows = [];
  for (const stream of run.streams) {
    const isMain = stream.name.endsWith("default stream"), last = rows.at(-1);
    const isFirst = last?.rank !== stream.rank;
    if (!view.allStreams && !isMain && !isFirst && !last.isMain) {
      Object.assign(last, { name: "side streams", slices: last.slices.concat(stream.slices) });
      continue;
    }
    const top = (last ? last.top + last.height : AXIS) + (isFirst ? 7 : 1);
    rows.push({ ...stream, isMain, isFirst, top, height: isMain ? 22 : 12 });
  }
  view.rows = rows;
}

function drawTimeline(selection) {
  const last = view.rows.at(-1), height = last.top + last.height + 2;
  const { box, text } = painter($("timeline"), LABELS + plotWidth(), height);
  const rough = (view.to - view.from) / Math.max(2, plotWidth() / 120), unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  for (let tick = Math.ceil(view.from / step); tick * step < view.to; tick++) {
    const [size, name] = step >= 1e5 ? [1e6, "s"] : step >= 100 ? [1e3, "ms"] : [1, "µs"];
    box("#8884", xOf(tick * step), 4, 1, height);
    text(`${Number(((tick * step) / size).toPrecision(12))} ${name}`, xOf(tick * step) + 4, 11);
  }
  for (const row of view.rows) {
    if (row.isFirst) text(row.rank, 0, row.top + row.height / 2);
    text(row.name, LABELS - 8, row.top + row.height / 2, "right");
    box("#8881", LABELS, row.top, plotWidth(), row.height);
    for (const category of ["wait", "stuck", "compute", "backward", "transfer"]) {
      // Neighbours are joined, or their edges would show as stripes.
      let left = 0, right = 0;
      const paint = () => box(CATEGORIES[category][1], left, row.top, right - left, row.height);
      for (const slice of row.slices) {
        if (slice.cat !== category || slice.ts > view.to || slice.ts + slice.dur < view.from) continue;
        const from = Math.max(xOf(slice.ts), LABELS);
        const to = Math.max(xOf(slice.ts + slice.dur), category === "transfer" ? from + 1.5 : from);
        if (from > right + 0.2 || from < left) paint(), (left = right = from);
        right = Math.max(right, to);
      }
      paint();
    }
  }
  if (selection) box("#8885", selection[0], 0, selection[1] - selection[0], height);
}

function describeSlice({ offsetX: x, offsetY: y }) {
  const row = view.rows.find((one) => y >= one.top && y < one.top + one.height);
  const under = row?.slices.filter((one) => x >= LABELS && xOf(one.ts) - 1 <= x && x <= xOf(one.ts + one.dur) + 1);
  const slice = under?.find((one) => one.cat === "transfer") ?? under?.[0];
  return slice ? `${slice.name}\n${slice.args.site}\n${timeText(slice.dur)}, from ${timeText(slice.ts)}` : "";
}

function drawMemory() {
  $("memory").replaceChildren();
  const peakOf = (samples) => samples.reduce((most, [, bytes]) => Math.max(most, bytes), 0);
  const highest = Math.max(1, ...[...run.devices.values()].map(peakOf));
  for (const [name, samples] of run.devices) {
    const row = add($("memory"), "div", "", "device");
    add(row, "span", name);
    const svg = row.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
    svg.setAttribute("viewBox", "0 0 1000 100");
    svg.setAttribute("preserveAspectRatio", "none");
    const across = (time) => Math.min(Math.max((time - view.from) / (view.to - view.from), 0), 1) * 1000;
    const steps = samples.map(([time, bytes]) => `H${across(time)}V${100 - (100 * bytes) / highest}`);
    svg.appendChild(document.createElementNS(svg.namespaceURI, "path")).setAttribute("d", `M0 100${steps.join("")}H1000V100Z`);
    add(row, "span", `peak ${bytesText(peakOf(samples))}`, "note");
  }
}

function showTraffic() {
  const flows = trace?.otherData.traffic ?? [];
  $("traffic-section").hidden = !flows.length;
  // Of a dry run's ranks, most may be absent and have no traffic.
  const present = report.dry_run?.running_ranks ?? Array(report.ranks).keys();
  const ranks = [...new Set([...present, ...flows.flatMap((flow) => [flow.from, flow.to])])].sort((a, b) => a - b);
  const size = ranks.length;
  const most = flows.reduce((bytes, flow) => Math.max(bytes, flow.bytes), 1);
  $("traffic-note").textContent = `From the row's rank to the column's; collectives as rings. The darkest is ${bytesText(most)}.`;
  const margin = 28, cell = Math.min(56, 300 / size), side = cell * size;
  const { box, text } = painter($("traffic"), margin + side, margin + side);
  const middle = (place) => margin + (place + 0.5) * cell;
  box("#8881", margin, margin, side, side);
  for (let place = 0; place < size; place += Math.ceil(28 / cell)) {
    text(ranks[place], middle(place), margin - 10, "center");
    text(ranks[place], margin - 6, middle(place), "right");
  }
  for (const { bytes, ...flow } of flows) {
    const from = ranks.indexOf(flow.from), to = ranks.indexOf(flow.to);
    box(`rgb(232 137 12 / ${0.15 + (0.85 * bytes) / most})`, margin + to * cell, margin + from * cell, Math.max(cell, 1), Math.max(cell, 1));
    if (cell > 50) text(bytesText(bytes), middle(to), middle(from), "center");
  }
  $("traffic").onpointermove = (event) => {
    const [to, from] = [event.offsetX, event.offsetY].map((at) => ranks[Math.floor((at - margin) / cell)]);
    const flow = flows.find((one) => one.from === from && one.to === to);
    showTip(event, flow ? `rank ${from} to rank ${to}: ${bytesText(flow.bytes)}` : "");
  };
}

function redraw(changes) {
  Object.assign(view, changes);
  $("streams").textContent = view.allStreams ? "Join side streams" : "Show all streams";
  layOutRows();
  drawTimeline();
  drawMemory();
}

function showTimeline() {
  $("time").hidden = $("memory-section").hidden = !run.streams.length;
  if (!run.streams.length) return;
  $("caveat").textContent = trace.otherData.note;
  for (const [category, [name, color]] of Object.entries(CATEGORIES)) {
    if (!run.streams.some((stream) => stream.slices.some((slice) => slice.cat === category))) continue;
    addKey($("legend"), name, color);
  }
  const canvas = $("timeline");
  const selection = (event) => [view.dragged, event.offsetX].sort((a, b) => a - b);
  canvas.onpointerdown = (event) => (view.dragged = event.offsetX);
  canvas.onpointermove = (event) => (view.dragged === null ? showTip(event, describeSlice(event)) : drawTimeline(selection(event)));
  canvas.onpointerup = canvas.onpointerleave = (event) => {
    showTip(event, "");
    if (view.dragged === null) return;
    const [left, right] = selection(event), [from, to] = [timeAt(left), timeAt(right)];
    redraw({ dragged: null, ...(right - left > 4 && to - from > 0.01 ? { from, to } : {}) });
  };
  $("whole").onclick = () => redraw({ from: 0, to: run.end });
  $("streams").onclick = () => redraw({ allStreams: !view.allStreams });
  onresize = () => redraw();
  redraw();
}

showFindings();
showTimeline();
showTraffic();
$("traffic").onpointerleave = (event) => showTip(event, "");
