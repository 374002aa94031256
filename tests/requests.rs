//! A request does what it says or is refused, and the refusal has the right status and hint.

mod bootstrap;
mod commands;
mod routes;
