// A server's address, and the token and TLS files that go with it.

import { readFileSync } from "node:fs";
import { isIP, isIPv4 } from "node:net";
import { homedir } from "node:os";
import { join } from "node:path";
import { checkServerIdentity } from "node:tls";
import { type ChannelCredentials, credentials } from "@grpc/grpc-js";
import { messageOf, ToolwaveError } from "./errors.js";

/** Paths of PEM files. With no `ca`, the public authorities are trusted. */
export interface Tls {
  ca?: string;
  cert?: string;
  key?: string;
}

export interface Access {
  /** `HOST:PORT`. */
  address: string;
  /** In place of `TOOLWAVE_TOKEN`. */
  token?: string;
  /** In place of the TLS variables. By default, TLS is used for every address but loopback. */
  tls?: Tls | boolean;
}

export function isLoopback(address: string): boolean {
  const host = /^(\[[\da-f:.]+\]|[\w.-]+):\d{1,5}$/i.exec(address)?.[1]?.toLowerCase();
  if (!host) {
    const advice = "write HOST:PORT, such as 127.0.0.1:7471";
    throw new ToolwaveError("INVALID_SETTING", `"${address}" is not an address; ${advice}`);
  }
  return host === "localhost" || host === "[::1]" || (isIPv4(host) && host.startsWith("127."));
}

/**
 * The name for a TLS handshake with an IP address. grpc-js would send the address itself, which
 * Node.js refuses, and cannot send none. The certificate is still checked against the address.
 */
export function standInName(address: string): string | undefined {
  return isIP(hostOf(address)) ? "ip-address.invalid" : undefined;
}

function hostOf(address: string): string {
  return address.replace(/^\[|\]?:\d+$/g, "");
}

/** The token that `toolwave serve` wrote is for this machine, and goes nowhere else. */
export function findToken({ address, token, tls }: Access): string {
  const certified =
    typeof tls === "object" ? tls.cert : (tls ?? true) && process.env.TOOLWAVE_CLIENT_CERT;
  const local = isLoopback(address) && !certified;
  const found = token || process.env.TOOLWAVE_TOKEN || (local ? storedToken() : "");
  if (!/^[ -~]*$/.test(found.trim())) {
    const problem = "the token has characters that no token has; copy it again";
    throw new ToolwaveError("UNAUTHENTICATED", problem);
  }
  return found.trim();
}

/** A token crosses a network unencrypted only if the user has said so. */
export function tlsCredentials({ address, tls }: Access): ChannelCredentials | undefined {
  const { env } = process;
  const found = {
    ca: env.TOOLWAVE_TLS_CA,
    cert: env.TOOLWAVE_CLIENT_CERT,
    key: env.TOOLWAVE_CLIENT_KEY,
  };
  const plaintext = isLoopback(address) || /^(1|true)$/i.test(env.TOOLWAVE_PLAINTEXT ?? "");
  if (!(tls ?? (Object.values(found).some(Boolean) || !plaintext))) return undefined;
  const { ca, cert, key } = typeof tls === "object" ? tls : found;
  if (!cert !== !key) {
    const problem = "a client certificate and its key go together; give both, or neither";
    throw new ToolwaveError("INVALID_SETTING", problem);
  }
  try {
    return credentials.createSsl(readPem(ca), readPem(key), readPem(cert), {
      checkServerIdentity: (_, shown) => checkServerIdentity(hostOf(address), shown),
    });
  } catch (error) {
    const problem = `the TLS files cannot be used: ${messageOf(error)}; check their paths and format`;
    throw new ToolwaveError("INVALID_SETTING", problem);
  }
}

function readPem(path: string | undefined): Buffer | null {
  if (!path) return null;
  const data = readFileSync(path);
  if (!data.includes("-----BEGIN ")) throw new Error(`${path} is not in the PEM format`);
  return data;
}

function storedToken(): string {
  const { env, platform } = process;
  const usual = platform === "darwin" ? "Library/Application Support" : ".local/state";
  const folder =
    env.TOOLWAVE_STATE_DIR?.replace(/^~(?=\/|$)/, homedir) ||
    join(env.XDG_STATE_HOME || join(homedir(), usual), "toolwave");
  try {
    return readFileSync(join(folder, "token"), "utf8");
  } catch {
    return "";
  }
}
