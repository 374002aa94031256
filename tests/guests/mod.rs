//! Linux guests that run an image, under the agent.

mod exec;
mod network;
mod running;
