// JSON that keeps every digit, in browsers that can: a plain parse would round integers beyond 2^53.

export function parse(text) {
  return JSON.parse(text, (key, value, context) =>
    typeof value === "number" && context?.source && String(value) !== context.source ? JSON.rawJSON(context.source) : value,
  );
}

export const number = (value) => Number(value?.rawJSON ?? value);

export const pretty = (value) => JSON.stringify(value, null, 2);
