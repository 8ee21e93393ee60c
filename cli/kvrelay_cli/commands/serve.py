"""`kvrelay serve`: runs a router and its workers on this machine, and keeps them running."""

import http.client
import json
import logging
import math
import secrets
import shlex
import signal
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from kvrelay_cli.commands.roles import build_router_config
from kvrelay_cli.hub.resolve import as_resolved, resolve_head, resolve_model
from kvrelay_cli.options.settings import Settings
from kvrelay_cli.supervisor.child import Child
from kvrelay_cli.supervisor.drain_socket import DrainSocket
from kvrelay_cli.supervisor.hardware import check_compiler, find_hardware
from kvrelay_cli.supervisor.layout import plan_workers
from kvrelay_cli.supervisor.ports import http_status, is_listening, reachable, reserve_port
from kvrelay_cli.supervisor.watchdog import watching
from kvrelay_core.config import RouterConfig, WorkerConfig
from kvrelay_rpc.addresses import join_address

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_PROGRESS_EVERY_S = 10.0
_EXIT_GRACE_S = 5.0  # after a child's own drain timeout


def serve(settings: Settings) -> None:
    hardware = find_hardware(settings.get("device", "auto"))
    plans = plan_workers(settings, hardware)
    if hardware.gpus:
        check_compiler()
        settings = settings.replace({"device": "cuda"})
    model = resolve_model(settings, weights=True, roles=["router", *(plan.role for plan in plans)])
    settings = resolve_head(settings)
    config = build_router_config(settings, model)
    # Children get the folder, so that a restart needs no network and finds the same weights.
    shared = as_resolved(settings, model).replace(
        {
            "served-model-name": "\n".join([config.served_model_name, *config.model_aliases]),
            "cluster-secret": config.cluster_secret or secrets.token_urlsafe(32),
        }
    )
    layout = ", ".join(f"{count} {role}" for role, count in Counter(plan.role for plan in plans).items())
    device = f"{len(hardware.gpus)} GPU(s)" if hardware.gpus else f"{hardware.cores} CPU core(s)"
    logger.info("Starting %s on %s, with workers: %s", model.name, device, layout)

    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    with ExitStack() as cleanup:
        port = config.port or reserve_port(config.host, cleanup)
        grpc_port = config.grpc_port or reserve_port(config.host, cleanup)
        loopback = "::1" if ":" in config.host else "127.0.0.1"
        workers = []
        for plan in plans:
            worker_port, probe_port = reserve_port(loopback, cleanup), reserve_port(loopback, cleanup)
            own = {**plan.options, "host": loopback, "port": worker_port, "metrics-port": probe_port}
            workers.append(Child(plan.role, shared.replace(own), plan.gpus))
            cleanup.callback(workers[-1].kill)
            cleanup.enter_context(watching(workers[-1], loopback, probe_port))
        own = {
            "host": config.host,
            "port": port,
            "grpc-port": grpc_port,
            "workers": ",".join(worker.address for worker in workers),
        }
        # With TLS, the router may ask for a certificate that this process does not have.
        if config.tls:
            own["probe-port"] = reserve_port(config.host, cleanup)
        router = Child("router", shared.replace(own))
        cleanup.callback(router.kill)
        cleanup.enter_context(watching(router, reachable(config.host), router.probe_port))

        sockets = [DrainSocket(worker, cleanup) for worker in workers]
        _supervise(router, workers, sockets, signals, _banner(config, port, grpc_port))
        logger.info("Finishing the open requests. Send the signal again to stop at once.")
        # The router goes first, and until it has gone its streams need workers that are kept alive.
        _drain([router], config.drain_timeout_s, signals, workers)
        _drain(workers, settings.build(WorkerConfig, model=model).drain_timeout_s, signals)


def _supervise(
    router: Child,
    workers: Sequence[Child],
    sockets: Sequence[DrainSocket],
    signals: Sequence[int],
    banner: str,
) -> None:
    children = [*workers, router]
    started_at = reported_at = time.monotonic()
    announced = False
    while not signals:
        _keep_alive(workers)
        router.keep_alive()
        for drain_socket in sockets:
            drain_socket.poll()
        # Only once our own workers are up, or another server on that port could answer for the router.
        is_due = announced or all(worker.is_serving for worker in workers)
        if is_due and not router.is_serving and router.is_running and _is_healthy(router):
            router.mark_serving()
        if not announced and router.is_serving:
            announced = True
            print(banner, flush=True)
        elif not announced and time.monotonic() - reported_at > _PROGRESS_EVERY_S:
            reported_at = time.monotonic()
            waiting = ", ".join(child.role for child in children if not child.is_serving)
            logger.info("Still starting after %.0f s: %s", reported_at - started_at, waiting)
        time.sleep(_POLL_S)


def _keep_alive(workers: Sequence[Child]) -> None:
    for worker in workers:
        worker.keep_alive()
        if not worker.is_serving and is_listening(worker.host, worker.port):
            worker.mark_serving()


def _drain(
    children: Sequence[Child], timeout_s: float | None, signals: Sequence[int], needed: Sequence[Child] = ()
) -> None:
    for child in children:
        if child.is_serving or child.role == "router":
            child.terminate()
        else:
            child.kill()  # it is still loading, and holds no request
    deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s + _EXIT_GRACE_S
    while len(signals) < 2 and time.monotonic() < deadline and any(child.is_running for child in children):
        _keep_alive(needed)
        time.sleep(_POLL_S)


def _is_healthy(router: Child) -> bool:
    try:
        return http_status(reachable(router.host), router.probe_port, "/health", timeout_s=1) == 200
    except (OSError, http.client.HTTPException):
        return False


def _banner(config: RouterConfig, port: int, grpc_port: int) -> str:
    host = reachable(config.host)
    url = f"{'https' if config.tls else 'http'}://{join_address(host, port)}/v1"
    body = {"model": config.served_model_name, "messages": [{"role": "user", "content": "Hello!"}]}
    needs_key = config.api_keys or config.tenants
    key = ' -H "Authorization: Bearer ${KVRELAY_API_KEY:-$VLLM_API_KEY}"' if needs_key else ""
    return (
        f"\nkvrelay is serving {config.served_model_name}\n"
        f"  OpenAI API  {url}\n"
        f"  gRPC (SDK)  {join_address(host, grpc_port)}\n\n"
        f"  curl {shlex.quote(f'{url}/chat/completions')} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )
