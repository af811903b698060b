// Figures as people read them. An unknown figure is a dash.

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const numbers = (options) => new Intl.NumberFormat("en-US", options).format;
const threeDigits = numbers({ maximumSignificantDigits: 3 });
const short = numbers({ notation: "compact", maximumSignificantDigits: 3 });

export const whole = orDash(numbers({ maximumFractionDigits: 0 }));
export const compact = orDash((value) => (Math.abs(value) < 1e15 ? short(value) : value.toExponential(1)));
export const loss = orDash((value) => (Math.abs(value) < 1000 ? value.toPrecision(4) : compact(value)));
export const percent = orDash(numbers({ style: "percent", maximumFractionDigits: 1 }));
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const bytes = orDash((value) => {
  for (const unit of ["B", "kB", "MB", "GB"]) {
    if (value < 999.5) return `${threeDigits(value)} ${unit}`;
    value /= 1000;
  }
  return `${compact(value)} TB`;
});

export const duration = orDash((seconds) => {
  if (seconds < 9.995) return `${Number(seconds.toFixed(2))} s`;
  const total = Math.round(seconds);
  const parts = [
    [Math.floor(total / 86400), "d"],
    [Math.floor(total / 3600) % 24, "h"],
    [Math.floor(total / 60) % 60, "min"],
    [total % 60, "s"],
  ];
  const first = parts.findIndex(([count]) => count);
  return parts
    .slice(first, first + 2)
    .filter(([count]) => count)
    .map(([count, unit]) => `${whole(count)} ${unit}`)
    .join(" ");
});

// Both times must be from one clock: the browser's may differ from the node's.
export function ago(then, now) {
  if (then == null) return "–";
  return now - then < 3 ? "just now" : `${duration(Math.round(now - then)).split(" ", 2).join(" ")} ago`;
}

export const date = orDash((at) =>
  new Date(at * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" }),
);

export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
