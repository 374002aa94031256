//! Linux guests that run an image, under the agent.

mod container;
mod egress;
mod exec;
pub(crate) mod neighbour;
mod network;
mod running;
