/* All that NCCL needs of libmlx5: whether a device is one of its own. Here, that is what sysfs says of the driver. */
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

bool mlx5dv_is_supported(struct ibv_device *device)
{
    char link[PATH_MAX], driver[PATH_MAX] = "";
    snprintf(link, sizeof link, "%s/device/driver", device->ibdev_path);
    return readlink(link, driver, sizeof driver - 1) > 0 && strstr(driver, "/mlx5");
}
