//! Linux guests that run an image, under the agent.

mod container;
mod egress;
mod exec;
mod neighbour;
mod network;
mod running;
