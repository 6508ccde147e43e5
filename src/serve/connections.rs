//! From a listener to the routes.

use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

/// How long a connection may take over a request's headers, or lie idle. `axum::serve` would keep it for good.
const HEADER_TIME: Duration = Duration::from_secs(30);

pub async fn accept(mut listener: TcpListener, router: Router) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME);
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        // Tokens are small, and should not wait for more.
        let _ = stream.set_nodelay(true);
        tokio::spawn(server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone())));
    }
}
