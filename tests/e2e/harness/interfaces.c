// Brings up loopback in a new network namespace, and adds 10.9.8.7, which is not a loopback address.
#include <arpa/inet.h>
#include <net/if.h>
#include <sys/ioctl.h>

int main(void) {
  int control = socket(AF_INET, SOCK_DGRAM, 0);
  struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP}, alias = {.ifr_name = "lo:1"};
  *(struct sockaddr_in *)&alias.ifr_addr = (struct sockaddr_in){AF_INET, 0, {inet_addr("10.9.8.7")}};
  return ioctl(control, SIOCSIFFLAGS, &up) || ioctl(control, SIOCSIFADDR, &alias);
}
