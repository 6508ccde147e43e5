//! Who may use the server.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};

use super::error::ApiError;

/// Returns an error unless a request with these headers may be answered.
///
/// With a key, only those who have it get in. Without one the server is on loopback, and turns away what a web page
/// from elsewhere has a browser send.
pub fn authorize(headers: &HeaderMap, api_key: Option<&str>) -> Result<(), ApiError> {
    match api_key {
        Some(api_key) => check_key(headers, api_key),
        None => check_is_local(headers),
    }
}

fn check_key(headers: &HeaderMap, api_key: &str) -> Result<(), ApiError> {
    if let Some(authorization) = header_text(headers, header::AUTHORIZATION)
        && let Some((scheme, given)) = authorization.split_once(' ')
        && scheme.eq_ignore_ascii_case("bearer")
        // BLAKE3 hashes are compared in constant time.
        && blake3::hash(given.as_bytes()) == blake3::hash(api_key.as_bytes())
    {
        return Ok(());
    }
    let message = "send the server's key as `Authorization: Bearer KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

fn check_is_local(headers: &HeaderMap) -> Result<(), ApiError> {
    for name in [header::HOST, header::ORIGIN] {
        if header_text(headers, name).is_some_and(|value| !names_loopback(value)) {
            let message =
                "without a key, the server answers only to localhost; start it with TEMPER_API_KEY to use another name";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_host", message));
        }
    }
    Ok(())
}

/// Returns a header's value if the request has it. A value that is not text comes back empty, which no check accepts.
fn header_text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Returns whether a `Host` or an `Origin` names this machine.
fn names_loopback(host_or_origin: &str) -> bool {
    let without_scheme = host_or_origin.split_once("://").map_or(host_or_origin, |(_, rest)| rest);
    let Ok(authority) = without_scheme.parse::<Authority>() else { return false };
    let host = authority.host().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
