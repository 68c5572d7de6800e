// The gpumond tab. TensorBoard imports this into an empty frame, whose base is the plugin's route.

const LEAST_PAUSE_MS = 3000;
const PAUSE_IN_READS = 4; // so that a long log keeps the server busy for a fifth of the time at most

const STYLE = `
  body { margin: 0; padding: 0 1.5rem 2rem; }
  nav.gpumond { display: flex; gap: 0.8em; align-items: center; padding: 0.9em 0; }
  nav select { font: inherit; padding: 0.25em 0.4em; max-width: 60%; }
  nav [role=status] { color: var(--muted); }
  .outdated { opacity: 0.4; }
`;

function add(parent, name, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(name), properties));
}

function load(name, properties) {
  return new Promise((onload, onerror) => add(document.head, name, { ...properties, onload, onerror }));
}

async function ask(route) {
  const response = await fetch(route).catch(() => null);
  if (!response?.ok) throw new Error("TensorBoard does not answer. Trying again.");
  const answer = await response.json();
  if (answer.error) throw new Error(answer.error);
  return answer;
}

// TensorBoard's own switch for dark mode shows only as a class on its body.
function followTheme() {
  const outer = parent.document.body;
  const follow = () => {
    const isDark = outer.classList.contains("dark-mode");
    document.documentElement.style.colorScheme = isDark ? "dark" : "light";
    document.documentElement.style.background = isDark ? "#303030" : "white";
  };
  new MutationObserver(follow).observe(outer, { attributeFilter: ["class"] });
  follow();
}

class Tab {
  constructor() {
    const bar = add(document.body, "nav", { className: "gpumond" });
    add(bar, "label", { textContent: "Show", htmlFor: "choice" });
    this.list = add(bar, "select", { id: "choice", onchange: () => this.choose() });
    this.status = add(bar, "span", { role: "status", textContent: "Reading the logs…" });
    this.view = add(document.body, "div");
    this.chosen = null; // until the user chooses, the first is shown
    this.shown = {};
    this.round = 0;
  }

  choose() {
    this.chosen = this.list.value;
    this.status.textContent = "Reading the logs…";
    this.view.className = "outdated";
    this.refresh();
  }

  // A new round ends the one before, whose answer may still be on its way.
  async refresh() {
    const round = ++this.round;
    const began = performance.now();
    const isVisible = !document.hidden && innerWidth > 0;
    try {
      if (isVisible) await this.update(() => round === this.round);
    } catch (error) {
      if (round === this.round) this.status.textContent = error.message ?? error;
      this.shown = {};
    }
    const pause = Math.max(LEAST_PAUSE_MS, PAUSE_IN_READS * (performance.now() - began));
    setTimeout(() => round === this.round && this.refresh(), isVisible ? pause : 300);
  }

  async update(isCurrent) {
    const { choices } = await ask("choices");
    if (!isCurrent()) return;
    const { key, size } = choices.find((each) => each.key === this.chosen) ?? choices[0];
    this.fillList(choices, key);
    if (key !== this.shown.key || size !== this.shown.size || this.shown.is_live) {
      const report = await ask(`report?${new URLSearchParams({ choice: key })}`);
      if (!isCurrent()) return;
      if (key === this.shown.key && this.view.contains(getSelection().anchorNode) && String(getSelection())) {
        this.status.textContent = "Paused while text is selected.";
        return;
      }
      await this.show({ ...report, key, size });
    }
    this.view.className = "";
    this.status.textContent = "";
  }

  // Options that are replaced would close the list under the user's hand.
  fillList(choices, key) {
    const listed = JSON.stringify(choices.map((each) => [each.key, each.title]));
    if (listed === this.listed) return;
    this.listed = listed;
    this.list.replaceChildren(...choices.map((each) => new Option(each.title, each.key)));
    this.list.value = key;
  }

  // The server has escaped all text in `html`. The charts' element stays, and with it the zoom.
  async show(report) {
    const before = this.shown;
    this.shown = report;
    if (report.html !== before.html) {
      const charts = document.getElementById("charts");
      this.view.innerHTML = report.html;
      if (charts && report.figure) document.getElementById("charts").replaceWith(charts);
      else if (charts) Plotly.purge(charts);
    }
    if (report.figure) await drawCharts(document.getElementById("charts"), report.figure, report.subject);
  }
}

export async function render() {
  followTheme();
  add(document.head, "style", { textContent: STYLE });
  const tab = new Tab();
  await Promise.all([load("link", { rel: "stylesheet", href: "report.css" }), load("script", { src: "plotly.js" })]);
  await load("script", { src: "charts.js" });
  tab.refresh();
}
