// node validate.mjs FOLDER < OBJECTS.json prints a list of problems for each object.
// FOLDER holds the kubernetes-models packages, whose validators are generated from each project's own API types.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const PACKAGES = {
  "cert-manager.io": "cert-manager",
  "gateway.networking.k8s.io": "gateway-api",
  "keda.sh": "keda",
  "monitoring.coreos.com": "prometheus-operator",
};

// The validators let unknown fields pass. Those are the ones that they never read.
function watched(value, path, unread) {
  if (value === null || typeof value !== "object") return value;
  const inner = Array.isArray(value) ? [] : {};
  for (const [key, each] of Object.entries(value)) {
    unread.add(`${path}/${key}`);
    inner[key] = watched(each, `${path}/${key}`, unread);
  }
  return new Proxy(inner, { get: (target, key) => (unread.delete(`${path}/${String(key)}`), target[key]) });
}

async function problemsOf(object) {
  const file = `${PACKAGES[object.apiVersion.split("/")[0]]}/${object.apiVersion}/${object.kind}.js`;
  const module = await import(pathToFileURL(`${process.argv[2]}/node_modules/@kubernetes-models/${file}`));
  const unread = new Set();
  try {
    module[object.kind].prototype.validate.call(watched(object, "", unread));
  } catch (error) {
    return [error.message];
  }
  return [...unread].map((path) => `unknown field ${path}`);
}

console.log(JSON.stringify(await Promise.all(JSON.parse(readFileSync(0, "utf8")).map(problemsOf))));
