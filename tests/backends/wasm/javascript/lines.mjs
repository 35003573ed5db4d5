import { createInterface } from "node:readline";
import { basename } from "path";
import shapes, { area } from "./shapes.mjs";
import helper, { n } from "./helper.js";
import kit from "kit";

console.log(shapes, area(n), helper.n, kit, basename(import.meta.url), typeof require);
for await (const line of createInterface({ input: process.stdin })) console.log(line.length, line.at(-1));
