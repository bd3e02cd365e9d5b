// Draws each rank's peak of memory as a bar, with the rows of the report's "memory".

const MEMORY_PARTS = [
  ["parameters", "parameters", "#3b78d8"],
  ["gradients", "gradients", "#2fa37a"],
  ["optimizer_state", "optimizer state", "#8e63ce"],
  ["activations", "activations", "#e8890c"],
  ["temporaries", "temporaries", "#c9b22e"],
  ["cache", "reserved beyond those", "#8886"],
];
const MOST_BARS = 64;

function ranksText(ranks) {
  const spans = [];
  for (const rank of ranks) {
    if (spans.at(-1)?.[1] === rank - 1) spans.at(-1)[1] = rank;
    else spans.push([rank, rank]);
  }
  const texts = spans.map(([first, last]) => (first === last ? first : `${first}-${last}`));
  return `${ranks.length === 1 ? "rank" : "ranks"} ${texts.join(", ")}`;
}

function showPeak(peak, scale, isOpen) {
  const row = Object.assign(add($("peaks"), "details", "", "peak"), { open: isOpen });
  const head = add(row, "summary");
  const name = ranksText(peak.ranks) + (peak.device === undefined ? "" : ` on cuda:${peak.device}`);
  add(head, "span", name).title = name;
  const bar = add(head, "span", "", "stack");
  const bytesOf = { ...peak, cache: peak.reserved - peak.allocated };
  for (const [key, label, color] of MEMORY_PARTS) {
    const part = Object.assign(add(bar, "i"), { title: `${label}: ${bytesText(bytesOf[key])}` });
    Object.assign(part.style, { width: `${(100 * bytesOf[key]) / scale}%`, background: color });
  }
  add(head, "span", `${bytesText(peak.allocated)} allocated, ${bytesText(peak.reserved)} reserved, ${bytesText(peak.headroom)} free`, "note");
  add(row, "p", MEMORY_PARTS.map(([key, label]) => `${bytesText(bytesOf[key])} ${label}`).join(", "));
  add(row, "pre", peak.lines.map((one) => `${bytesText(one.bytes).padStart(9)}  ${one.file}:${one.line}`).join("\n"));
}

function showPeaks() {
  if (!report.memory) return;
  const { peaks, margin } = report.memory;
  const most = (key) => peaks.reduce((bytes, peak) => Math.max(bytes, peak[key]), 1);
  // A tiny model would be no more than a line in a whole GPU.
  const showsGpu = most("reserved") > most("capacity") / 20;
  const shown = peaks.toSorted((a, b) => b.allocated - a.allocated).slice(0, MOST_BARS);
  const scale = showsGpu ? `A whole bar is a GPU of ${bytesText(most("capacity"))}` : `Each GPU has ${bytesText(most("capacity"))}`;
  const rest = peaks.length > shown.length ? ` Only the ${MOST_BARS} fullest are shown.` : "";
  $("peaks-note").textContent = `${scale}. The CUDA context, NCCL's buffers and libraries' workspaces are not counted: allow ${bytesText(margin)} for them.${rest}`;
  $("peaks-section").hidden = false;
  for (const [, label, color] of MEMORY_PARTS) addKey($("peaks-legend"), label, color);
  for (const peak of peaks.filter((one) => shown.includes(one))) {
    showPeak(peak, most(showsGpu ? "capacity" : "reserved"), peak === shown[0]);
  }
}

showPeaks();
