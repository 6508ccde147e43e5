//! The URLs of the server.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Bytes, to_bytes};
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};

use super::auth::authorize;
use super::error::ApiError;
use super::handler::RequestHandler;
use super::prefix_cache::Requester;
use super::request::{CompletionRequest, Endpoint};
use super::response::ResponseStream;

const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

type Handler = State<Arc<RequestHandler>>;

pub fn router(handler: Arc<RequestHandler>) -> Router {
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(retrieve_model))
        .route("/v1/chat/completions", post(|handler, peer, request| complete(handler, peer, request, Endpoint::Chat)))
        .route("/v1/completions", post(|handler, peer, request| complete(handler, peer, request, Endpoint::Text)))
        .route("/metrics", get(metrics))
        // This guards the routes above it. `/health` needs no key.
        .route_layer(from_fn_with_state(Arc::clone(&handler), require_authorization))
        .route("/health", get(health))
        .fallback(|| no_such_route(StatusCode::NOT_FOUND, "unknown_url"))
        .method_not_allowed_fallback(|| no_such_route(StatusCode::METHOD_NOT_ALLOWED, "wrong_method"))
        .with_state(handler)
}

async fn no_such_route(status: StatusCode, code: &'static str) -> ApiError {
    ApiError::new(
        status,
        code,
        "use GET /v1/models, POST /v1/chat/completions, POST /v1/completions, GET /metrics or GET /health",
    )
}

async fn require_authorization(State(handler): Handler, request: Request, next: Next) -> Result<Response, ApiError> {
    authorize(request.headers(), handler.catalog.options.api_key.as_deref())?;
    Ok(next.run(request).await)
}

async fn health(State(handler): Handler) -> Json<Value> {
    let max_queue = handler.catalog.options.max_queue;
    Json(json!({ "status": "ok", "replies": handler.num_queued_replies(), "max_queue": max_queue }))
}

async fn metrics(State(handler): Handler) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], handler.metrics.render())
}

fn model_card(name: &str) -> Value {
    json!({ "id": name, "object": "model", "created": 0, "owned_by": "temper" })
}

async fn list_models(State(handler): Handler) -> Json<Value> {
    let cards: Vec<Value> = handler.catalog.names().into_iter().map(model_card).collect();
    Json(json!({ "object": "list", "data": cards }))
}

async fn retrieve_model(State(handler): Handler, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    if !handler.catalog.names().contains(&name.as_str()) {
        return Err(handler.catalog.unknown_model_error(&name));
    }
    Ok(Json(model_card(&name)))
}

async fn complete(
    State(handler): Handler,
    Extension(address): Extension<IpAddr>,
    http_request: Request,
    endpoint: Endpoint,
) -> Response {
    let response = answer(&handler, address, http_request, endpoint).await.into_response();
    handler.metrics.count_request(response.status());
    response
}

async fn answer(
    handler: &Arc<RequestHandler>,
    address: IpAddr,
    http_request: Request,
    endpoint: Endpoint,
) -> Result<Response, ApiError> {
    let body = read_body(http_request).await?;
    // The id is random, and is also the seed of a request that has none.
    let request_id = RandomState::new().hash_one(());
    let request = CompletionRequest::parse(&body, endpoint, handler.catalog.options.max_tokens, request_id)?;
    let is_streaming = request.is_streaming;
    let requester = Requester { request_id, address, cache_salt: request.cache_salt.clone() };
    let response = handler.handle(request, requester).await?;
    if is_streaming {
        return Ok(server_sent_events(response));
    }
    Ok(Json(response.into_json().await?).into_response())
}

async fn read_body(request: Request) -> Result<Bytes, ApiError> {
    match tokio::time::timeout(BODY_TIMEOUT, to_bytes(request.into_body(), MAX_BODY_BYTES)).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(_)) => {
            let message = format!("the body may have {MAX_BODY_BYTES} bytes");
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
        }
        Err(_) => {
            let message = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message))
        }
    }
}

/// Streams the chunks of `response`, then its usage or its error if it has one, and then `[DONE]`.
fn server_sent_events(response: ResponseStream) -> Response {
    // The state becomes `None` along with the last chunk.
    let chunks = stream::unfold(Some(response), |response: Option<ResponseStream>| async move {
        let mut response = response?;
        match response.next_chunk().await {
            Ok(Some(chunk)) => Some((chunk, Some(response))),
            Ok(None) => response.usage_chunk().map(|chunk| (chunk, None)),
            Err(error) => Some((error.to_json(), None)),
        }
    });
    let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
    Sse::new(lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)))).into_response()
}
