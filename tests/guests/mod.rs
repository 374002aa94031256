//! Linux guests that run an image, under the agent.

mod copies;
mod disks;
mod exec;
mod identity;
mod network;
mod running;
