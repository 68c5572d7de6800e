// Draws the figure of charts.py, for the page and for the TensorBoard tab. Needs plotly.js.
"use strict";

// plotly takes a time without a zone as it stands, which is as if it were UTC.
const millisOf = (time) => (typeof time === "number" ? time : Date.parse(`${time.replace(" ", "T")}Z`));
const timeOf = (millis) => new Date(millis).toISOString().replace("T", " ").slice(0, -1);

// Round step numbers at the times when those steps began. Steps are not evenly spaced in time,
// so the ticks are chosen anew for each range.
function stepTicks(batches, [since, until], widthPx) {
  const shown = batches.filter(([began, ended]) => ended >= since && began <= until);
  const timeOfStep = ([began, ended, first, last], step) => began + ((ended - began) * (step - first)) / (last + 1 - first);
  let steps = 0;
  let millis = 0;
  for (const [began, ended, first, last] of shown) {
    steps += last + 1 - first;
    millis += ended - began;
  }
  const apartMillis = ((until - since) * 50) / widthPx;
  const rough = Math.max((apartMillis * steps) / (millis || 1), 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const stride = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = { tickvals: [], ticktext: [] };
  let before = -Infinity;
  for (const batch of shown) {
    const [, , first, last] = batch;
    for (let step = Math.ceil(first / stride) * stride; step <= last; step += stride) {
      const at = timeOfStep(batch, step);
      if (at < since || at > until || at - before < 0.8 * apartMillis) continue;
      ticks.tickvals.push(timeOf(at));
      ticks.ticktext.push(step.toLocaleString("en"));
      before = at;
    }
  }
  return ticks;
}

// plotly's own way back leads to the scales of its first figure, which a running job outgrows.
const HOME = { name: "Go back", icon: Plotly.Icons.home, click: (element) => element.emit("plotly_doubleclick") };
const CONFIG = {
  responsive: true,
  displaylogo: false,
  doubleClick: false,
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", HOME, "toImage"]], // none leads to a web site
};

// While `view` stays the same, a new figure keeps the zoom and the lines that were hidden.
async function drawCharts(element, figure, view) {
  element.style.height = `${figure.layout.height}px`; // or it may collapse when drawn again
  const { data, layout } = structuredClone(figure); // plotly writes into them
  await Plotly.react(element, data, { ...layout, uirevision: view }, CONFIG);
  element.removeAllListeners("plotly_relayout");
  element.removeAllListeners("plotly_doubleclick");
  element.on("plotly_doubleclick", () => setTimeout(() => drawCharts(Plotly.purge(element), figure, view)));
  if (!figure.steps.length) return;
  const batches = figure.steps.map(([began, ended, ...steps]) => [millisOf(began), millisOf(ended), ...steps]);
  const numberSteps = () => {
    const range = element.layout.xaxis.range.map(millisOf);
    const { l, r } = element.layout.margin;
    const { tickvals, ticktext } = stepTicks(batches, range, Math.max(element.clientWidth - l - r, 100));
    return Plotly.relayout(element, { "xaxis2.tickvals": tickvals, "xaxis2.ticktext": ticktext });
  };
  element.on("plotly_relayout", (change) => "xaxis2.tickvals" in change || numberSteps());
  await numberSteps();
}
