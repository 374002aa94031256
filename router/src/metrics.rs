//! The router's `/metrics` and `/health`. `docs/reference/router.md` lists the metrics.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::http::{Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use mvm_http::Refusal;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::Router;

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels<const N: usize> = [(&'static str, String); N];

/// The metrics that are counted as things happen. Those of the hosts are read at each scrape.
pub(crate) struct Metrics {
    answers: Family<Labels<2>, Counter>,
    pass_overs: Family<Labels<2>, Counter>,
    times: Family<Labels<1>, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        let times = Family::<_, Histogram>::new_with_constructor(|| {
            Histogram::new(exponential_buckets(0.0005, 2.0, 18))
        });
        Self { answers: Family::default(), pass_overs: Family::default(), times }
    }
}

impl Metrics {
    pub fn note_answer(&self, route: &str, refusal: Option<Refusal>, took: Duration) {
        let outcome = refusal.map_or("answered".to_owned(), |it| it.code().to_string());
        self.answers.get_or_create(&[("route", route.to_owned()), ("outcome", outcome)]).inc();
        self.times.get_or_create(&[("route", route.to_owned())]).observe(took.as_secs_f64());
    }

    pub fn note_pass_over(&self, route: &str, refusal: Refusal) {
        let reason = if refusal == Refusal::NoHost {
            "unreachable".to_owned()
        } else {
            refusal.code().to_string()
        };
        self.pass_overs.get_or_create(&[("route", route.to_owned()), ("reason", reason)]).inc();
    }
}

pub(crate) fn answer<B>(router: &Router, request: &Request<B>) -> Response {
    let mut text = String::new();
    match request.uri().path() {
        "/health" => "ok\n".into_response(),
        "/metrics" if encode(&mut text, &registry(router)).is_ok() => {
            ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response()
        }
        _ => (StatusCode::NOT_FOUND, "there are only /metrics and /health\n").into_response(),
    }
}

fn registry(router: &Router) -> Registry {
    let (up, in_flight) = <(Family<Labels<2>, Gauge>, Family<Labels<2>, Gauge>)>::default();
    let requests = Family::<Labels<2>, Counter>::default();
    for route in &router.routes {
        for host in route.hosts() {
            let labels = [("route", route.spec.name.clone()), ("host", host.address.to_string())];
            up.get_or_create(&labels).set(host.is_up().into());
            in_flight
                .get_or_create(&labels)
                .set(host.load().in_flight.try_into().unwrap_or(i64::MAX));
            requests.get_or_create(&labels).inc_by(host.requests.load(Relaxed));
        }
    }
    let (mut registry, metrics) = (Registry::with_prefix("mvm_router"), &router.metrics);
    registry.register("requests", "Requests, by their outcome", metrics.answers.clone());
    registry.register(
        "response_seconds",
        "The time until a response begins",
        metrics.times.clone(),
    );
    registry.register(
        "pass_overs",
        "Attempts that a host did not take",
        metrics.pass_overs.clone(),
    );
    registry.register("host_up", "Whether a host gets new requests", up);
    registry.register("host_in_flight", "The requests that a host has now", in_flight);
    registry.register("host_requests", "The requests that a host has answered", requests);
    registry
}
