//! Reuses the large buffers that a stream of pages passes through.
//!
//! The allocator gives a large buffer back to the kernel when it is freed. Each new one then costs
//! a page fault and a cleared page for every 4 KiB, which is more than it costs to fill.

use std::mem;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

type FreeBuffers = Mutex<Vec<Vec<u8>>>;

/// The buffers of one operation. They are freed with the pool, or at their last use after that.
#[derive(Default)]
pub struct BufferPool(Arc<FreeBuffers>);

/// A buffer that returns to its pool when it is dropped.
struct PooledBuffer {
    buffer: Vec<u8>,
    pool: Weak<FreeBuffers>,
}

impl BufferPool {
    /// An empty buffer with room for `capacity` bytes.
    pub fn take(&self, capacity: usize) -> Vec<u8> {
        let mut buffer = self.0.lock().pop().unwrap_or_default();
        buffer.clear();
        buffer.reserve(capacity);
        buffer
    }

    /// Shares a filled buffer. It returns to the pool once no slice of the result is left.
    pub fn freeze(&self, buffer: Vec<u8>) -> Bytes {
        Bytes::from_owner(PooledBuffer { buffer, pool: Arc::downgrade(&self.0) })
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            pool.lock().push(mem::take(&mut self.buffer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_only_after_its_last_slice_is_dropped() {
        let pool = BufferPool::default();
        let mut buffer = pool.take(4096);
        buffer.extend(b"old content");
        let slice = pool.freeze(buffer).slice(4..);
        assert_eq!(pool.take(0).capacity(), 0);
        assert_eq!(slice, "content");
        drop(slice);
        let reused = pool.take(0);
        assert!(reused.is_empty() && reused.capacity() >= 4096);
    }
}
