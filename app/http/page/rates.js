// Each backend's tokens a second, worked out from its running count.
export const HISTORY = 120;
const SMOOTHING = 4;

let records = new Map();

export function measure(backends) {
  const now = performance.now() / 1000;
  const next = ({ name, tokens }) => {
    const { samples = [], rates = [] } = records.get(name) ?? {};
    const [first] = samples;
    const latest = first ? [Math.max(tokens - first.tokens, 0) / (now - first.now)] : [];
    return {
      samples: [...samples, { now, tokens }].slice(-SMOOTHING),
      rates: [...rates, ...latest].slice(-HISTORY),
    };
  };
  records = new Map(backends.map((backend) => [backend.name, next(backend)]));
}

export const ratesOf = ({ name }) => records.get(name).rates;
export const rateOf = (backend) => ratesOf(backend).at(-1) ?? 0;
