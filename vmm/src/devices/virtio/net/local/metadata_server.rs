//! The TCP connections of the metadata service. Each carries one request.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::Socket;

use super::stack::Stack;
use super::{MetadataService, MetadataStore};

const PORT: u16 = 80;
/// The most connections at a time. One more takes the place of the oldest.
const MAX_CONNECTIONS: usize = 32;
const BUFFER_SIZE: usize = 16 << 10;

pub(super) struct MetadataServer {
    service: MetadataService,
    store: MetadataStore,
    /// The oldest comes first.
    connections: VecDeque<Connection>,
}

struct Connection {
    tcp: SocketHandle,
    request: Vec<u8>,
    /// What is left to send, once the request is whole.
    response: Option<Vec<u8>>,
}

impl MetadataServer {
    pub fn new(service: MetadataService, store: MetadataStore) -> Self {
        Self { service, store, connections: VecDeque::new() }
    }

    pub fn address(&self) -> Ipv4Addr {
        self.service.address
    }

    /// Makes sure that a socket listens. In smoltcp, each takes only one connection.
    pub fn listen(&mut self, stack: &mut Stack) {
        if self.connections.iter().any(|it| stack.socket(it.tcp).is_listening()) {
            return;
        }
        let tcp = stack.add_socket(BUFFER_SIZE);
        // It fails only for a socket that is open already.
        let _ = stack.socket(tcp).listen((self.service.address, PORT));
        self.connections.push_back(Connection { tcp, request: Vec::new(), response: None });
        if self.connections.len() > MAX_CONNECTIONS + 1 {
            self.connections.pop_front().into_iter().for_each(|it| stack.remove_socket(it.tcp));
        }
    }

    /// Reads requests and sends responses, as far as the guest allows.
    pub fn advance(&mut self, stack: &mut Stack) {
        let Self { service, store, connections } = self;
        connections.retain_mut(|connection| {
            let is_open = stack.socket(connection.tcp).is_open();
            match is_open {
                true => connection.advance(stack.socket(connection.tcp), service, store),
                false => stack.remove_socket(connection.tcp),
            }
            is_open
        });
    }
}

impl Connection {
    fn advance(&mut self, tcp: &mut Socket, service: &MetadataService, store: &MetadataStore) {
        let mut buffer = [0; 2048];
        // What follows the request's head is read, and dropped.
        while let Ok(len @ 1..) = tcp.recv_slice(&mut buffer) {
            if self.response.is_none() {
                self.request.extend(&buffer[..len]);
                self.response = service.answer(store, &self.request);
            }
        }
        if let Some(rest) = &mut self.response {
            rest.drain(..tcp.send_slice(rest).unwrap_or(0));
        }
        let is_given_up = tcp.may_send() && !tcp.may_recv();
        if self.response.as_ref().map_or(is_given_up, Vec::is_empty) {
            tcp.close();
        }
    }
}
