"use strict";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000;
const HISTORY = 60;
const NONE = "–";
const FLOWS = {
  requests: "Requests ended here",
  prefilled_tokens: "Tokens prefilled",
  received_tokens: "KV tokens from peers",
  restored_tokens: "KV tokens from CPU or disk",
  generated_tokens: "Tokens generated",
};
const TIERS = { device: "Device", cpu: "CPU", disk: "Disk" };
const LATENCIES = { first_token: "First token", per_token: "Per token", request: "Request" };

const byId = (id) => document.getElementById(id);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const count = (value) => (value == null ? NONE : compact.format(value));
const percent = (share) => `${Math.round(100 * share)}%`;

// Strings become text nodes, so nothing in a report is ever read as markup.
function element(tag, children = [], className = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 1) return `${(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function gauge(share) {
  const fill = element("span");
  fill.style.width = percent(Math.min(1, share));
  return element("span", [percent(share), element("span", [fill], "bar")]);
}

const fullness = (tier) => (tier ? gauge(tier.used_bytes / (tier.capacity_bytes || 1)) : NONE);

function sparkline(values) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const top = Math.max(...values) || 1;
  const points = values.map((value, index) => `${HISTORY - values.length + index},${1 - value / top}`);
  svg.setAttribute("viewBox", `0 -0.05 ${HISTORY - 1} 1.1`);
  svg.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("points", points.join(" "));
  svg.append(line);
  return svg;
}

function fillTable(id, headings, rows) {
  const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, [cell])));
  const head = headings.length ? [row("th", headings)] : [];
  byId(id).replaceChildren(...head, ...rows.map((cells) => row("td", cells)));
}

function showState(text, className, problem) {
  Object.assign(byId("state"), { textContent: text, className });
  Object.assign(byId("problem"), { textContent: problem ?? "", hidden: !problem });
}

function showFlows(history) {
  const tiles = Object.entries(FLOWS).map(([name, label]) =>
    element("div", [
      element("small", [label]),
      element("strong", [count(history.at(-1)?.[name])]),
      sparkline(history.map((past) => past[name])),
    ]),
  );
  byId("flows").replaceChildren(...tiles);
}

function showModels(models) {
  byId("models").parentElement.hidden = models.length < 2;
  const rows = models.map(({ model, problem, retired, traffic_share, open_sequences, queued, finished, latency_s }) => [
    model,
    !problem ? element("span", ["ready"], "ready") : retired ? "retired" : element("span", ["not ready"], "down"),
    gauge(traffic_share),
    ...[open_sequences, queued, finished.stop + finished.length, finished.error].map(count),
    ...[latency_s.first_token.p50, latency_s.per_token.p50].map(duration),
  ]);
  fillTable("models", ["Model", "State", "Share", "Open", "Queued", "Finished", "Failed", "First token", "Per token"], rows);
}

function showWorkers(workers, namesModels) {
  const headings = ["Address", "Role", "Weights", "State", "Running", "Waiting", "Pinned", ...Object.values(TIERS)];
  if (namesModels) headings.splice(1, 0, "Model");
  const rows = workers.map((worker) => [
    worker.address,
    ...(namesModels ? [worker.model] : []),
    worker.role,
    worker.fingerprint,
    element("span", [worker.state], worker.state),
    count(worker.running),
    count(worker.waiting),
    worker.state === "down" ? NONE : gauge(worker.pinned_share),
    ...Object.keys(TIERS).map((tier) => fullness(worker.cache[tier])),
    ...[worker.prefilled_tokens, worker.generated_tokens, worker.preemptions].map(count),
  ]);
  fillTable("workers", [...headings, "Prefilled", "Generated", "Preempted"], rows);
}

function showLinks(links) {
  byId("links").parentElement.hidden = !links.length;
  const lines = (texts) => element("div", texts.map((text) => element("div", [text])));
  const rows = links.map((link) => [
    link.to,
    lines(link.from),
    element("span", [link.transport], link.transport === "none" ? "down" : ""),
    lines(Object.entries(link.skipped).map(([name, reason]) => `${name}: ${reason}`)),
  ]);
  fillTable("links", ["To", "From", "By", "Why not faster"], rows);
}

function showErrors(errors) {
  const rows = errors.map((error) =>
    [element("span", [`${error.status} ${error.cause}`], error.status >= 500 ? "error" : ""), count(error.count)]);
  fillTable("errors", [], rows.length ? rows : [["None"]]);
}

function showTenants(tenants) {
  byId("tenants").parentElement.hidden = !tenants.length;
  const rows = tenants.map((tenant) => [
    tenant.name,
    String(tenant.weight),
    ...[tenant.open, tenant.requests, tenant.limited, tenant.prompt_tokens, tenant.completion_tokens].map(count),
  ]);
  fillTable("tenants", ["Name", "Weight", "Open", "Requests", "429s", "Prompt tokens", "Output tokens"], rows);
}

function show(report) {
  const { model, problem, warnings, uptime_s, requests, latency_s, cache, recoveries, workers, events } = report;
  const down = report.models.filter((each) => each.problem && !each.retired);
  const notes = [...down.map((each) => `${each.model}: ${each.problem}`), ...warnings];
  byId("model").textContent = model;
  byId("uptime").textContent = `up ${duration(uptime_s)}`;
  showState(problem ? "not ready" : "ready", problem ? "down" : "ready", problem ?? notes.join(" "));
  showFlows(report.per_second_history);
  showErrors(report.errors);
  showTenants(report.tenants);
  showLinks(report.kv_links);
  showModels(report.models);
  showWorkers(workers, report.models.length > 1);
  fillTable("requests", [], [
    ["Open sequences", count(requests.open_sequences)],
    ["Queued", count(requests.queued)],
    ["Completed", count(requests.completed)],
    ["Cancelled", count(requests.cancelled)],
    ["Failed", count(requests.failed)],
    ["Error replies", count(requests.error_replies)],
  ]);
  fillTable("latency", ["", "p50", "p90", "p99"], Object.entries(LATENCIES).map(([name, label]) =>
    [label, ...["p50", "p90", "p99"].map((rank) => duration(latency_s[name][rank]))]));
  fillTable("cache", ["", "Used", "Of", ""], [
    ...Object.entries(cache).map(([name, tier]) =>
      [TIERS[name], size(tier.used_bytes), size(tier.capacity_bytes), fullness(tier)]),
    ["Prompt hits", count(requests.cached_tokens), count(requests.prompt_tokens),
      gauge(requests.cached_tokens / (requests.prompt_tokens || 1))],
  ]);
  fillTable("recoveries", [], [
    ["Workers lost", count(recoveries.workers_lost)],
    ["Sequences continued", count(recoveries.sequences_continued)],
    ["Requests given up", count(recoveries.requests_given_up)],
  ]);
  byId("events").replaceChildren(...events.map(({ time, level, message }) =>
    element("li", [element("time", [new Date(1000 * time).toLocaleTimeString()]), message], level)));
}

async function refresh() {
  const main = document.querySelector("main");
  try {
    // From the origin, since fetch refuses a URL that has credentials in it.
    const url = `${location.origin}${location.pathname}.json`;
    const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    show(await response.json());
    main.className = "";
  } catch (error) {
    showState("unreachable", "down", `The router does not answer (${error.message}). These figures are old.`);
    main.className = "stale";
  }
  setTimeout(refresh, PERIOD_MS);
}

refresh();
