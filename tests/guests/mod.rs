//! Linux guests that run an image, under the agent.

mod container;
mod exec;
mod network;
mod running;
