//! Linux guests that run an image, under the agent.

mod copies;
mod exec;
mod freezing;
mod network;
mod running;
