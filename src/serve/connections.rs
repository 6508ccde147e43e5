//! From a listener to the routes.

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
const HEADER_TIME: Duration = Duration::from_secs(30);

/// Accepts connections until `stop` comes, and then returns once the requests under way have been answered.
/// Each request carries its client's [`IpAddr`](std::net::IpAddr) as an extension.
pub async fn accept(mut listener: TcpListener, router: Router, mut stop: Receiver<()>) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME);
    let connections = GracefulShutdown::new();
    while let Either::Right(((stream, peer), _)) = select(&mut stop, pin!(Listener::accept(&mut listener))).await {
        // Tokens are small, and should not wait for more.
        let _ = stream.set_nodelay(true);
        let service = TowerToHyperService::new(router.clone().layer(Extension(peer.ip())));
        tokio::spawn(connections.watch(server.serve_connection(TokioIo::new(stream), service)));
    }
    drop(listener);
    connections.shutdown().await;
}
