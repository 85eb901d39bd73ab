// A gRPC channel to a toolwave server, with its token and errors that say what to do.

import { BinaryReader } from "@bufbuild/protobuf/wire";
import * as grpc from "@grpc/grpc-js";
import { type Access, findToken, isLoopback, standInName, tlsCredentials } from "./access.js";
import { type Reason, ToolwaveError } from "./errors.js";
import { MAX_RESPONSE_BYTES } from "./limits.js";

interface Service {
  name: "Dispatcher" | "Budget";
  fullName: string;
}

export interface Method<Request, Response> {
  name: string;
  requestType: { encode(message: Request): { finish(): Uint8Array } };
  responseType: { decode(input: Uint8Array): Response };
}

/** Where a name has several addresses, each channel picks one at random. */
const SPREAD = '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}';

const GRPC_REASONS: Partial<Record<grpc.status, Reason>> = {
  [grpc.status.RESOURCE_EXHAUSTED]: "TOO_LARGE",
  [grpc.status.UNIMPLEMENTED]: "SERVER_TOO_OLD",
};

export class Channel {
  readonly address: string;
  readonly #service: Service;
  readonly #client: grpc.Client;
  readonly #metadata = new grpc.Metadata();
  readonly #secure: boolean;

  constructor(access: Access, service: Service) {
    this.address = access.address;
    this.#service = service;
    const token = findToken(access);
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
    const tls = tlsCredentials(access);
    this.#secure = tls !== undefined;
    const credentials = tls ?? grpc.credentials.createInsecure();
    this.#client = new grpc.Client(`dns:///${this.address}`, credentials, {
      "grpc.max_receive_message_length": MAX_RESPONSE_BYTES,
      "grpc.enable_http_proxy": Number(!isLoopback(this.address)),
      "grpc.ssl_target_name_override": standInName(this.address),
      // A shared pool would make a new channel sit out an old one's reconnection delay.
      "grpc.use_local_subchannel_pool": 1,
      "grpc.enable_retries": 0,
      "grpc.enable_channelz": 0,
      "grpc.service_config": SPREAD,
      "grpc.service_config_disable_resolution": 1,
      // With Node's 64 KiB, a large answer would take a round trip for each piece.
      "grpc-node.flow_control_window": 2 ** 24,
      "grpc.keepalive_time_ms": 15_000,
      "grpc.keepalive_timeout_ms": 15_000,
    });
  }

  call<Request, Response>(
    method: Method<Request, Response>,
    request: Request,
    timeoutMs = Infinity,
  ): Promise<Response> {
    const options = { deadline: Date.now() + timeoutMs };
    return new Promise((resolve, reject) => {
      const done = (error: grpc.ServiceError | null, response?: Response) => {
        if (error) reject(this.explain(error));
        else resolve(response as Response);
      };
      this.#client.makeUnaryRequest(...this.#wire(method), request, this.#metadata, options, done);
    });
  }

  stream<Request, Response>(
    method: Method<Request, Response>,
  ): grpc.ClientDuplexStream<Request, Response> {
    return this.#client.makeBidiStreamRequest(...this.#wire(method), this.#metadata);
  }

  explain(status: grpc.StatusObject): ToolwaveError {
    const { address } = this;
    const service = this.#service.name === "Budget" ? "budget service" : "dispatcher";
    const reason = reasonOf(status) ?? GRPC_REASONS[status.code] ?? "UNAVAILABLE";
    const problems: Partial<Record<Reason, string>> = {
      UNAVAILABLE:
        `no ${service} answers at ${address}; check the address, or start one with ` +
        `\`toolwave serve\` (${status.details})` +
        (this.#secure ? ". If it has no TLS, set TOOLWAVE_PLAINTEXT=1" : ""),
      SERVER_TOO_OLD: `${address} offers no ${service}, or an old one; upgrade it`,
      UNAUTHENTICATED:
        `the ${service} at ${address} refused the token; set TOOLWAVE_TOKEN to the server's, ` +
        "which by default is in the file `token` of its state folder",
    };
    return new ToolwaveError(reason, problems[reason] ?? status.details);
  }

  /** RPCs under way go on to their end. */
  close(): void {
    this.#client.close();
  }

  #wire<Request, Response>({ name, requestType, responseType }: Method<Request, Response>) {
    const encode = (request: Request) => {
      const bytes = requestType.encode(request).finish();
      return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
    };
    const decode = (bytes: Buffer) => responseType.decode(bytes);
    return [`/${this.#service.fullName}/${name}`, encode, decode] as const;
  }
}

/** Three fields deep, which does not call for stubs of `google.rpc`. */
function reasonOf({ metadata }: grpc.StatusObject): Reason | undefined {
  const [status] = metadata.get("grpc-status-details-bin");
  const detail = field(status as Buffer | undefined, 3);
  if (!field(detail, 1)?.toString().endsWith("/google.rpc.ErrorInfo")) return undefined;
  return field(field(detail, 2), 1)?.toString() as Reason | undefined;
}

function field(message: Buffer | undefined, wanted: number): Buffer | undefined {
  const reader = new BinaryReader(message ?? Buffer.alloc(0));
  while (reader.pos < reader.len) {
    const [number, type] = reader.tag();
    if (number === wanted) return Buffer.from(reader.bytes());
    reader.skip(type);
  }
  return undefined;
}
