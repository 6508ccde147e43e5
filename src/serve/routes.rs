//! The routes, and who may use them.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::to_bytes;
use axum::extract::{Path, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};

use super::answer::Answer;
use super::counter::Counter;
use super::prefix_cache::Sender;
use super::refusal::Refusal;
use super::request::{CompletionRequest, Endpoint};

const BODY_BYTES: usize = 4 << 20;
const BODY_TIME: Duration = Duration::from_secs(30);

type Shared = State<Arc<Counter>>;

pub fn router(counter: Arc<Counter>) -> Router {
    let absent = |status, code| async move {
        Refusal::new(status, code, "use GET /v1/models, POST /v1/chat/completions, POST /v1/completions or GET /health")
    };
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/chat/completions", post(|counter, peer, request| complete(counter, peer, request, Endpoint::Chat)))
        .route("/v1/completions", post(|counter, peer, request| complete(counter, peer, request, Endpoint::Text)))
        .route_layer(from_fn_with_state(Arc::clone(&counter), guard))
        .route("/health", get(health))
        .fallback(move || absent(StatusCode::NOT_FOUND, "unknown_url"))
        .method_not_allowed_fallback(move || absent(StatusCode::METHOD_NOT_ALLOWED, "wrong_method"))
        .with_state(counter)
}

/// With a key, only those who have it get in. Without one the server is on loopback, and turns away what a web page from elsewhere has a browser send.
fn admit(counter: &Counter, headers: &HeaderMap) -> Result<(), Refusal> {
    let text = |name: HeaderName| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    if let Some(key) = &counter.settings.api_key {
        let given = text(header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        // Hashes are compared in constant time.
        if given.is_none_or(|(_, given)| blake3::hash(given.as_bytes()) != blake3::hash(key.as_bytes())) {
            return Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "send the server's key as `Authorization: Bearer KEY`",
            ));
        }
    } else if !text(header::HOST).into_iter().chain(text(header::ORIGIN)).all(is_local) {
        let message =
            "without a key, the server answers only to localhost; start it with TEMPER_API_KEY to use another name";
        return Err(Refusal::new(StatusCode::FORBIDDEN, "foreign_host", message));
    }
    Ok(())
}

async fn guard(State(counter): Shared, request: Request, next: Next) -> Result<Response, Refusal> {
    admit(&counter, request.headers())?;
    Ok(next.run(request).await)
}

fn is_local(place: &str) -> bool {
    place.split_once("://").map_or(place, |(_, rest)| rest).parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

async fn health(State(counter): Shared) -> Json<Value> {
    let most = counter.settings.max_queue;
    Json(json!({ "status": "ok", "replies": most - counter.places.available_permits(), "max_queue": most }))
}

fn card(name: &str) -> Value {
    json!({ "id": name, "object": "model", "created": 0, "owned_by": "temper" })
}

async fn models(State(counter): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": Vec::from_iter(counter.names().into_iter().map(card)) }))
}

async fn model(State(counter): Shared, Path(name): Path<String>) -> Result<Json<Value>, Refusal> {
    if counter.names().contains(&&name[..]) { Ok(Json(card(&name))) } else { Err(counter.unknown(&name)) }
}

async fn complete(
    State(counter): Shared,
    Extension(address): Extension<IpAddr>,
    request: Request,
    route: Endpoint,
) -> Result<Response, Refusal> {
    let body = tokio::time::timeout(BODY_TIME, to_bytes(request.into_body(), BODY_BYTES)).await;
    let body = body
        .map_err(|_| {
            Refusal::new(
                StatusCode::REQUEST_TIMEOUT,
                "timeout",
                format!("the body did not arrive within {BODY_TIME:?}"),
            )
        })?
        .map_err(|_| {
            Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "body_too_large",
                format!("the body may have {BODY_BYTES} bytes"),
            )
        })?;
    let id = RandomState::new().hash_one(());
    let order = CompletionRequest::parse(&body, route, counter.settings.max_tokens, id)?;
    let (is_streaming, streams_usage) = (order.is_streaming, order.streams_usage);
    let sender = Sender { request: id, address, salt: order.cache_salt.clone() };
    let answer = counter.take(order, route, sender).await?;
    if !is_streaming {
        return Ok(Json(answer.whole().await?).into_response());
    }
    let chunks = stream::unfold(Some(answer), move |answer: Option<Answer>| async move {
        let mut answer = answer?;
        match answer.chunk().await {
            Ok(Some(chunk)) => Some((chunk, Some(answer))),
            Ok(None) => streams_usage.then(|| (answer.usage_chunk(), None)),
            Err(refusal) => Some((refusal.body(), None)),
        }
    });
    let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
    Ok(Sse::new(lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)))).into_response())
}
