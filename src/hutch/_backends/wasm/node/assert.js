const equal = use("equality");
const show = (value) => use("inspect").inspect(value, { depth: 8 });

class AssertionError extends Error {
  constructor({ message, actual, expected, operator }) {
    super(message);
    Object.assign(this, {
      name: "AssertionError",
      code: "ERR_ASSERTION",
      actual,
      expected,
      operator,
    });
  }
}

function fail(message = "Failed", details) {
  throw message instanceof Error
    ? message
    : new AssertionError({ message, operator: "fail", ...details });
}

function ok(actual, message) {
  if (!actual)
    fail(message ?? "The expression evaluated to a falsy value", {
      actual,
      expected: true,
      operator: "==",
    });
}

const comparison = (operator, holds, wording) => (actual, expected, message) => {
  if (!holds(actual, expected))
    fail(message ?? `Expected ${show(actual)} ${wording} ${show(expected)}`, {
      actual,
      expected,
      operator,
    });
};

function pair(name, opposite, holds, wording) {
  return {
    [name]: comparison(name, holds, `to ${wording}`),
    [opposite]: comparison(opposite, (a, b) => !holds(a, b), `not to ${wording}`),
  };
}

function isExpected(error, expected) {
  if (expected instanceof RegExp) return expected.test(String(error));
  if (typeof expected === "function") {
    if (expected.prototype && error instanceof expected) return true;
    return expected !== Error && !Error.isPrototypeOf(expected) && expected(error) === true;
  }
  const keys = [
    ...Object.keys(expected),
    ...(expected instanceof Error ? ["name", "message"] : []),
  ];
  const fits = (key) =>
    expected[key] instanceof RegExp && typeof error?.[key] === "string"
      ? expected[key].test(error[key])
      : equal(error?.[key], expected[key], true);
  return keys.every(fits);
}

function expectError(thrown, noun, expected, message) {
  if (typeof expected === "string") [expected, message] = [undefined, expected];
  if (!thrown.length) fail(message ?? `Missing expected ${noun}.`);
  if (expected !== undefined && !isExpected(thrown[0], expected)) {
    fail(message ?? `The error ${show(thrown[0])} does not match ${show(expected)}`, {
      actual: thrown[0],
      expected,
    });
  }
}

function thrownBy(work) {
  if (typeof work !== "function") throw new TypeError('The "fn" argument must be of type function');
  try {
    return (work(), []);
  } catch (error) {
    return [error];
  }
}

const rejectionOf = (work) =>
  (typeof work === "function" ? work() : work).then(
    () => [],
    (error) => [error],
  );

function expectNoError(thrown, noun) {
  if (thrown.length) fail(`Got unwanted ${noun}: ${show(thrown[0])}`, { actual: thrown[0] });
}

const checks = {
  AssertionError,
  ok,
  fail: (message) => fail(message),
  ...pair("equal", "notEqual", (a, b) => a == b || Object.is(a, b), "equal"),
  ...pair("strictEqual", "notStrictEqual", Object.is, "strictly equal"),
  ...pair("deepEqual", "notDeepEqual", (a, b) => equal(a, b, false), "deeply equal"),
  ...pair(
    "deepStrictEqual",
    "notDeepStrictEqual",
    (a, b) => equal(a, b, true),
    "deeply and strictly equal",
  ),
  ...pair(
    "match",
    "doesNotMatch",
    (text, pattern) => typeof text === "string" && pattern.test(text),
    "match",
  ),
  throws: (work, ...rest) => expectError(thrownBy(work), "exception", ...rest),
  rejects: async (work, ...rest) => expectError(await rejectionOf(work), "rejection", ...rest),
  doesNotThrow: (work) => expectNoError(thrownBy(work), "exception"),
  doesNotReject: async (work) => expectNoError(await rejectionOf(work), "rejection"),
  ifError: (error) => expectNoError(error === null || error === undefined ? [] : [error], "exception"),
};

const strict = Object.assign((...args) => ok(...args), checks, {
  equal: checks.strictEqual,
  notEqual: checks.notStrictEqual,
  deepEqual: checks.deepStrictEqual,
  notDeepEqual: checks.notDeepStrictEqual,
});
return Object.assign((...args) => ok(...args), checks, {
  strict: Object.assign(strict, { strict }),
});
