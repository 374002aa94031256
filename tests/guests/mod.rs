//! Linux guests that run an image, under the agent.

mod copies;
mod disks;
mod exec;
mod fairness;
mod freezing;
mod identity;
mod network;
mod running;
