// Turns the server's counts into rates and percentiles of the last few seconds.
"use strict";

const sum = (values) => values.reduce((total, value) => total + value, 0);

class Rates {
  #counts = new Map();
  #time = null;
  #intervals = []; // each {end, seconds, gains}, where gains are by "source/name"

  constructor(keptSeconds) {
    this.keptSeconds = keptSeconds;
  }

  // `sources` maps each process to its counts. One that comes, goes or restarts gains nothing.
  add(time, sources) {
    const counts = new Map();
    const gains = new Map();
    for (const [source, values] of sources) {
      for (const [name, count] of Object.entries(values)) {
        const key = `${source}/${name}`;
        counts.set(key, count);
        if (count > this.#counts.get(key)) gains.set(key, count - this.#counts.get(key));
      }
    }
    if (this.#time !== null) this.#intervals.push({ end: time, seconds: time - this.#time, gains });
    this.#counts = counts;
    this.#time = time;
    this.#intervals = this.#within(this.keptSeconds);
  }

  // After a gap in the readings, whose gains would pass for a rate that held all through it.
  forget() {
    this.#time = null;
    this.#intervals = [];
  }

  // Of these sources together, over the last `seconds`. NaN until there are two readings.
  perSecond(sources, name, seconds) {
    const intervals = this.#within(seconds);
    const gains = intervals.flatMap((one) => sources.map((s) => one.gains.get(`${s}/${name}`) ?? 0));
    return sum(gains) / sum(intervals.map((one) => one.seconds));
  }

  #within(seconds) {
    return this.#intervals.filter((one) => this.#time - one.end < seconds);
  }
}

// Interpolates within a bucket, as Prometheus does. `counts` has one more entry than `bounds`.
function percentile(share, counts, bounds) {
  let rank = share * sum(counts);
  if (!rank) return NaN;
  for (const [bucket, upper] of bounds.entries()) {
    const lower = bounds[bucket - 1] ?? 0;
    if (rank <= counts[bucket]) return lower + ((upper - lower) * rank) / counts[bucket];
    rank -= counts[bucket];
  }
  return bounds.at(-1);
}
