// Asks for the deployment's state every second, and shows it.
"use strict";

const POLL_MS = 1000;
const STALE_SECONDS = 5;
const RATE_SECONDS = 5;
const LATENCY_SECONDS = 15;
const TONES = {
  ready: "good", down: "bad", stalled: "bad", refused: "bad", silent: "bad", outdated: "bad",
};
const HALTED = { paused: "Paused", updating: "Updating", asleep: "Asleep" };

const rates = new Rates(LATENCY_SECONDS);
let heardAt = null; // by the wall clock, which also runs while the computer sleeps
const charts = {
  throughput: new Chart(byId("throughput"), format.rate),
  requests: new Chart(byId("requests"), format.rate),
  first_token: new Chart(byId("first-token"), format.seconds),
  inter_token: new Chart(byId("inter-token"), format.seconds),
};

let countedTokens = "output_tokens"; // a pooling model has none

const age = () => (Date.now() - heardAt) / 1000;
const rate = (sources, name) => rates.perSecond(sources, name, RATE_SECONDS);
const note = (text) => (text ? element("small", "", text) : "");
const badge = (health) => element("span", `health ${TONES[health] ?? ""}`, health);

const WORKER_COLUMNS = [
  ["Worker", "", (w) => [w.url.replace(/^ipc:.*\/|^tcp:\/\//, ""), note(w.reason)]],
  ["Health", "state", (w) => badge(w.health)],
  ["Role", "", (w) => w.role ?? "–"],
  ["Running", "number", (w) => format.number(w.load.running)],
  ["Queued", "number", (w) => format.number(w.load.waiting)],
  ["Tokens/s", "number", (w) => format.rate(rate([w.url], countedTokens))],
  ["KV cache", "wide", cacheCell],
];

const GATEWAY_COLUMNS = [
  ["Gateway", "", (g) => [g.name, note(`${g.host}, process ${g.pid}`)]],
  ["Health", "state", (g) => badge(g.health)],
  ["In flight", "number", (g) => format.number(g.in_flight)],
  ["Requests/s", "number", (g) => format.rate(rate([g.id], "generations"))],
  ["Memory", "number", (g) => format.with(g.memory_bytes / 1e6 || NaN, 0, " MB")],
  ["CPU", "wide", cpuCell],
];

function cacheCell({ load, total_pages }) {
  if (!total_pages) return note("None"); // an encoder's, or not known yet
  const [used, cached] = [load.used_pages / total_pages, load.cached_pages / total_pages];
  return [bar(used, cached), note(`${format.share(used)} in use, ${format.share(cached)} cached`)];
}

function cpuCell(gateway) {
  const share = rate([gateway.id], "cpu_seconds");
  return [bar(share), note(`${format.share(share)} of a core`)];
}

function render(state) {
  if (age() > STALE_SECONDS) loseTrack();
  heardAt = Date.now();
  const { hosts, workers } = state;
  const gateways = hosts.flatMap((host) =>
    host.gateways.map((one) => ({ ...one, host: host.name, id: `${host.id} ${one.pid}` })),
  );
  const time = performance.now() / 1000;
  // A worker that is out of reach reads zero, and its return would look like a burst.
  const heard = workers.filter((one) => !["connecting", "refused"].includes(one.health));
  rates.add(time, [
    ...heard.map((one) => [one.url, one.load]),
    ...gateways.map(({ id, generations, cpu_seconds }) => [id, { generations, cpu_seconds }]),
    ...hosts.map((one) => [one.id, one.counts]),
    ...hosts.map((one) => [`${one.id} first_token`, one.first_token]),
    ...hosts.map((one) => [`${one.id} inter_token`, one.inter_token]),
  ]);
  countedTokens = state.pooling ? "computed_tokens" : "output_tokens";
  renderCharts(time, state);
  renderTotals(state);
  fillTable(byId("workers"), WORKER_COLUMNS, workers);
  fillTable(byId("gateways"), GATEWAY_COLUMNS, gateways);
  byId("no-workers").hidden = workers.length > 0;
  show(byId("model"), state.model);
  show(byId("version"), `Trunkline ${state.version}`);
  show(byId("task"), state.pooling ? `This model does not generate text. ${state.pooling}` : "");
  byId("playground").hidden = Boolean(state.pooling);
  byId("task").hidden = !state.pooling;
  const ready = (one) => one.health === "ready";
  playground.follow(state.model, workers.some(ready));
  playground.offerPictures(state.images);
  const halted = workers.find((one) => Object.hasOwn(HALTED, one.health));
  const running = gateways.filter((one) => !["down", "silent"].includes(one.health));
  if (running.every((one) => one.health === "draining")) setHealth("Draining", "", state.warning);
  else if (halted) setHealth(HALTED[halted.health], "", state.warning);
  else if (!workers.some(ready)) setHealth("No worker", "bad", state.warning);
  else if ([...workers, ...gateways].every(ready)) setHealth("Serving", "good", state.warning);
  else setHealth("Degraded", "", state.warning);
}

function renderCharts(time, { hosts, workers, buckets, pooling }) {
  const [urls, ids] = [workers.map((one) => one.url), hosts.map((one) => one.id)];
  const computed = `${format.rate(rate(urls, "computed_tokens"))} including prompts`;
  charts.throughput.add(time, rate(urls, countedTokens), pooling ? "" : computed);
  const title = pooling ? "Tokens a second" : "Output tokens a second";
  show(byId("throughput").querySelector("figcaption"), title);
  const finished = rate(ids, "stop") + rate(ids, "length");
  const refused = sum(["overloaded", "unavailable", "rejected"].map((name) => rate(ids, name)));
  const others = `${format.rate(rate(ids, "abort"))} aborted, ${format.rate(refused)} refused`;
  charts.requests.add(time, finished, others);
  for (const name of ["first_token", "inter_token"]) {
    const sources = ids.map((id) => `${id} ${name}`);
    const counts = hosts[0][name].map((_, at) => rates.perSecond(sources, at, LATENCY_SECONDS));
    const [median, tail] = [0.5, 0.95].map((share) => percentile(share, counts, buckets));
    charts[name].add(time, median, tail ? `95% within ${format.seconds(tail)}` : "", tail);
  }
}

function renderTotals({ hosts, workers }) {
  const load = (name) => sum(workers.map((one) => one.load[name] ?? 0));
  const count = (name) => sum(hosts.map((one) => one.counts[name] ?? 0));
  const totals = {
    Running: format.number(load("running")),
    Queued: format.number(load("waiting") + sum(hosts.map((one) => one.held))),
    Finished: format.number(count("stop") + count("length")),
    "Cache hits": format.share(count("cached_tokens") / count("prompt_tokens")),
    "Turned away": format.number(count("overloaded") + count("unavailable")),
    Rejected: format.number(count("rejected")),
    Failed: format.number(count("error")),
    "Failed over": format.number(count("failovers")),
    Restarts: format.number(count("restarts")),
  };
  // These appear once their feature has been used.
  const drafted = load("drafted_tokens");
  if (drafted) totals["Drafts kept"] = format.share(load("accepted_drafts") / drafted);
  for (const [title, value] of [
    ["Pages restored", load("host_hit_pages") + load("storage_hit_pages")],
    ["Pages transferred", load("transferred_pages")],
    ["KV transfers failed", load("failed_handshakes") + load("failed_transfers")],
  ]) {
    if (value) totals[title] = format.number(value);
  }
  const entry = ([name, text]) => element("div", "", element("dt", "", name), element("dd", "", text));
  show(byId("totals"), ...Object.entries(totals).map(entry));
}

function setHealth(text, tone, warning = "") {
  byId("health").className = `health ${tone}`;
  show(byId("health"), text);
  show(byId("warning"), warning);
  byId("warning").hidden = !warning;
}

// The charts get a gap, and whatever answers next may be another server.
function loseTrack() {
  rates.forget();
  playground.listed = false;
}

function showAge() {
  if (byId("age").hidden) return;
  const stale = age() > STALE_SECONDS;
  if (stale && byId("warning").hidden) setHealth("Unreachable", "bad"); // a poll hangs
  show(byId("age"), age() < 2 ? "Updated just now" : `Figures are ${format.age(age())} old`);
  byId("age").className = stale ? "problem" : "quiet";
  document.body.classList.toggle("stale", stale);
}

function askForKey() {
  show(byId("login-problem"), api.key ? "The server does not know that key." : "");
  api.setKey("");
  setHealth("Locked", "");
  byId("overview").hidden = byId("forget").hidden = byId("age").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

// Goes on until the server asks for a key.
async function poll() {
  try {
    render(await api.get("/dashboard/state"));
    byId("overview").hidden = byId("age").hidden = false;
    byId("forget").hidden = !api.key;
    showAge();
  } catch (error) {
    loseTrack();
    if (error.status === 401) return askForKey();
    setHealth("Unreachable", "bad", `No news from the server; trying again. ${error.message}`);
  }
  setTimeout(poll, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(byId("key").value.trim());
  byId("key").value = "";
  byId("login").hidden = true;
  poll();
});

byId("forget").addEventListener("click", () => {
  api.setKey("");
  location.reload(); // which also drops the figures and the last answer
});

api.recallKey();
playground.start();
setInterval(showAge, POLL_MS); // also while a poll hangs
poll();
