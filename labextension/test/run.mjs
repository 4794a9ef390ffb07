import { execFileSync } from "node:child_process";

import { buildSync } from "esbuild";

const outfile = "lib/curves.test.cjs";
buildSync({ entryPoints: ["test/curves.test.ts"], bundle: true, platform: "node", outfile });
execFileSync(process.execPath, ["--test", outfile], { stdio: "inherit" });
