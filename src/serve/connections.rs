//! Accepting TCP connections, and handing their requests to the routes.

use std::pin::pin;
use std::time::Duration;

use axum::serve::Listener;
use axum::{Extension, Router};
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::oneshot::Receiver;

/// How long a connection may take over a request's headers, or lie idle. `axum::serve` would keep it for good.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);

/// Accepts connections until `stop_accepting` resolves. It then returns once the requests under way have been answered,
/// or as soon as `close` resolves.
///
/// Each request carries its client's [`IpAddr`](std::net::IpAddr) as an extension.
pub async fn serve(mut listener: TcpListener, router: Router, mut stop_accepting: Receiver<()>, close: Receiver<()>) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let connections = GracefulShutdown::new();
    loop {
        let (stream, peer) = match select(&mut stop_accepting, pin!(Listener::accept(&mut listener))).await {
            Either::Left(_) => break,
            Either::Right((accepted, _)) => accepted,
        };
        // A streamed token is a small packet, which should not wait for more.
        let _ = stream.set_nodelay(true);
        let service = TowerToHyperService::new(router.clone().layer(Extension(peer.ip())));
        tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service)));
    }
    drop(listener);
    select(pin!(connections.shutdown()), close).await;
}
