// Answers each datagram on port 7 with its sender's address, a space, and the datagram itself.
// It goes into the background once it listens.

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void) {
    static char request[65536], reply[65536 + 32];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7)};
    struct sockaddr *any = (struct sockaddr *)&address;
    int server = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(server, any, sizeof address) || daemon(0, 0)) return 1;
    for (;;) {
        socklen_t size = sizeof address;
        ssize_t len = recvfrom(server, request, sizeof request, 0, any, &size);
        if (len < 0) continue;
        int prefix = sprintf(reply, "%s ", inet_ntoa(address.sin_addr));
        memcpy(reply + prefix, request, len);
        sendto(server, reply, prefix + len, 0, any, size);
    }
}
