import { createHash, createPublicKey, verify } from "node:crypto";
import { readFileSync } from "node:fs";
import canonicalize from "canonicalize";
import { httpbis } from "http-message-signatures";
import { createLocalJWKSet, flattenedVerify } from "jose";

const { status, headers, body, jws, keys } = JSON.parse(readFileSync(0, "utf8"));

async function keyLookup({ keyid }) {
  const key = createPublicKey({ key: keys.find(({ kid }) => kid === keyid), format: "jwk" });
  return { verify: async (data, proof) => verify("sha256", data, { key, dsaEncoding: "ieee-p1363" }, proof) };
}

// The digest is worked out here, so a changed body changes what the signature is checked against.
headers["content-digest"] = `sha-256=:${createHash("sha256").update(body).digest("base64")}:`;
const requiredFields = ["@status", "content-type", "content-digest"];
const message = await httpbis.verifyMessage({ keyLookup, requiredFields }, { status, headers });
const payload = Buffer.from(canonicalize(JSON.parse(body))).toString("base64url");
const detached = await flattenedVerify({ ...jws, payload }, createLocalJWKSet({ keys })).then(() => true, () => false);
console.log(JSON.stringify({ message, detached }));
